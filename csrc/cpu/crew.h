// The threads of one call: their places in the plan, their barriers and their scratch.
#pragma once

#include <vector>

#include "pass.h"

namespace cudnnrnn::cpu {

template <class PassType>
class Crew {
 public:
  Crew(const Workload& work, int64_t threads, Kernel<PassType> kernel)
      : work_(work),
        plan_(make_plan(work, threads)),
        kernel_(kernel),
        barriers_(split().threads() > 1 ? split().teams() + 1 : 0) {
    // Layers above the first all have one shape.
    for (int64_t layer = 0; layer < std::min<int64_t>(work.model.layers, 2); ++layer) {
      Carver own, team;
      kernel_(worker(0, layer), nullptr, own, team);
      own_bytes_ = std::max(own_bytes_, own.used());
      team_bytes_ = std::max(team_bytes_, team.used());
    }
  }

  const Split& split() const { return plan_.split; }
  int64_t threads() const { return split().threads(); }

  // Obtains the scratch for the kernels and for whatever `lay_out` carves.
  template <class LayOut>
  void allocate(LayOut lay_out) {
    const auto carve = [&](Carver carver) {
      own_ = carver.take<char>(own_bytes_ * threads());
      team_ = carver.take<char>(team_bytes_ * split().teams());
      lay_out(carver);
      return carver.used();
    };
    scratch_.reset(take_block(carve(Carver())));
    carve(Carver(scratch_->data));
  }

  // Runs this thread's part of a layer; describe(direction, group) gives each pass.
  template <class Describe>
  void run_layer(int64_t thread, int64_t layer, Describe describe) {
    const int64_t team = thread / split().team;
    const Worker place = worker(thread, layer);
    for (int64_t direction = team / split().groups; direction < work_.model.directions;
         direction += split().directions) {
      const PassType pass = describe(direction, team % split().groups);
      Carver own = Carver::reusing(own_ + thread * own_bytes_, own_bytes_);
      Carver shared = Carver::reusing(team_ + team * team_bytes_, team_bytes_);
      kernel_(place, &pass, own, shared);
    }
  }

  void meet_all() { barrier(split().teams()).wait(threads()); }

  // This thread's part of work that needs no order.
  Range part(int64_t thread, int64_t total) const { return EvenSplit(total, threads())[thread]; }

 private:
  Worker worker(int64_t thread, int64_t layer) {
    const int64_t team = thread / split().team;
    return {
        work_.model,           work_.schedule, plan_, layer, plan_.groups[team % split().groups],
        thread % split().team, &barrier(team)};
  }

  Barrier& barrier(int64_t index) { return barriers_.empty() ? unused_ : barriers_[index]; }

  Workload work_;
  Plan plan_;
  Kernel<PassType> kernel_;
  std::vector<Barrier> barriers_;  // none for one thread, since aligned memory is slow to get
  Barrier unused_;
  size_t own_bytes_ = 0, team_bytes_ = 0;
  Scratch scratch_;
  char *own_ = nullptr, *team_ = nullptr;
};

}  // namespace cudnnrnn::cpu
