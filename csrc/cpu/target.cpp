#include "target.h"

#include <atomic>

#include "../error.h"
#include "platform.h"

namespace cudnnrnn::cpu {
namespace {

std::atomic<const Target*> selected{nullptr};

std::vector<const Target*> detect_targets() {
  std::vector<const Target*> targets;
  [[maybe_unused]] const Features features = processor_features();
#if defined(__x86_64__)
  if (features.avx512) targets.push_back(features.vnni ? &kAvx512Vnni : &kAvx512);
  if (features.avx2) targets.push_back(&kAvx2);
#elif defined(__aarch64__)
  if (features.dot_product) targets.push_back(&kDotProduct);
#endif
  targets.push_back(&kPortable);
  return targets;
}

}  // namespace

Multiplier Target::bfloat16_multiplier() const {
  static const bool has_pairs = processor_features().quick_bfloat16_pairs;
  if (on_tiles && can_use_tiles()) return Multiplier::kTiles;
  return on_pairs && has_pairs ? Multiplier::kPairs : Multiplier::kPlain;
}

const std::vector<const Target*>& supported_targets() {
  static const std::vector<const Target*> targets = detect_targets();
  return targets;
}

const Target& current_target() {
  const Target* target = selected;
  return target ? *target : *supported_targets().front();
}

void select_target(const std::string& name) {
  std::string names;
  for (const Target* target : supported_targets()) {
    if (name == target->name) {
      selected = target;
      return;
    }
    names += (names.empty() ? "" : ", ") + std::string(target->name);
  }
  fail("expected an instruction set that this processor has (", names, "), got '", name, "'");
}

}  // namespace cudnnrnn::cpu
