#include "lease.h"

#include <algorithm>
#include <list>
#include <map>
#include <mutex>

namespace cudnnrnn::cudnn {

struct Context {
  Context() { CUDNN_CALL(cudnnCreate, &handle); }
  ~Context() { cudnnDestroy(handle); }

  cudnnHandle_t handle;
  std::list<Network> networks;  // the most recently used first
};

namespace {

constexpr size_t kMostCachedNetworks = 64;

struct Pool {
  std::mutex mutex;
  std::map<int32_t, std::vector<std::unique_ptr<Context>>> idle_by_device;
};

// Never destroyed: at exit the CUDA driver may be gone before it.
Pool& pool() {
  static Pool* const instance = new Pool;
  return *instance;
}

std::unique_ptr<Context> borrow(Device device) {
  std::unique_lock lock(pool().mutex);
  auto& idle = pool().idle_by_device[device.index];
  if (idle.empty()) {
    lock.unlock();
    return std::make_unique<Context>();
  }
  std::unique_ptr<Context> context = std::move(idle.back());
  idle.pop_back();
  return context;
}

}  // namespace

Lease::Lease(Device device) : device_(device), scope_(device), context_(borrow(device)) {
  CUDNN_CALL(cudnnSetStream, context_->handle, scope_.stream);
}

Lease::~Lease() {
  const std::lock_guard lock(pool().mutex);
  pool().idle_by_device[device_.index].push_back(std::move(context_));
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
