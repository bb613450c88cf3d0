#include "lease.h"

#include <algorithm>
#include <list>
#include <map>
#include <mutex>

namespace cudnnrnn::cudnn {

struct Context {
  Context() { CUDNN_CALL(cudnnCreate, &handle); }
  ~Context() { cudnnDestroy(handle); }

  std::mutex mutex;
  cudnnHandle_t handle;
  std::list<Network> networks;  // the most recently used first
};

namespace {

constexpr size_t kMostCachedNetworks = 64;

using Contexts = std::multimap<int32_t, std::unique_ptr<Context>>;  // by device

// The contexts of threads that have ended. Never destroyed: at exit the driver may be gone first.
struct Spares {
  std::mutex mutex;
  Contexts contexts;
};

Spares& spares() {
  static Spares* const instance = new Spares;
  return *instance;
}

class ThreadContexts {
 public:
  ~ThreadContexts() {
    const std::lock_guard lock(spares().mutex);
    spares().contexts.merge(contexts_);
  }

  Context& on(int32_t device) {
    if (!contexts_.contains(device)) {
      const std::lock_guard lock(spares().mutex);
      contexts_.insert(spares().contexts.extract(device));
    }
    if (!contexts_.contains(device)) contexts_.emplace(device, std::make_unique<Context>());
    return *contexts_.find(device)->second;
  }

 private:
  Contexts contexts_;
};

thread_local ThreadContexts thread_contexts;

Context& shared_context(int32_t device) {
  static auto* const contexts = new std::map<int32_t, Context>;  // never destroyed either
  const std::lock_guard lock(spares().mutex);
  return (*contexts)[device];
}

}  // namespace

Lease::Lease(Device device, const NetworkSpec& spec)
    : scope_(device),
      context_(spec.compiled_batch ? &shared_context(device.index)
                                   : &thread_contexts.on(device.index)),
      turn_(context_->mutex) {
  CUDNN_CALL(cudnnSetStream, context_->handle, scope_.stream);
}

cudnnHandle_t Lease::handle() const { return context_->handle; }

const Network& Lease::network(const NetworkSpec& spec, const Call& call) {
  std::list<Network>& networks = context_->networks;
  const auto cached = std::find_if(networks.begin(), networks.end(),
                                   [&](const Network& network) { return network.spec == spec; });
  if (cached != networks.end()) {
    networks.splice(networks.begin(), networks, cached);
  } else {
    networks.emplace_front(context_->handle, spec, call);
    if (networks.size() > kMostCachedNetworks) networks.pop_back();
  }
  return networks.front();
}

}  // namespace cudnnrnn::cudnn
