// Stands where libcuda.so.1 does. Its functions are written in driver.py, and listed here by name.

#include <map>
#include <string>

namespace {
std::map<std::string, void*> functions;
int not_supported() { return 801; }
}  // namespace

extern "C" {

void stand_in_define(const char* name, void* function) { functions[name] = function; }

int cuDriverGetVersion(int* version) {
  *version = 13000;
  return 0;
}

int cuGetProcAddress_v2(const char* name, void** function, int, unsigned long long, int* status) {
  functions["cuGetProcAddress"] = reinterpret_cast<void*>(cuGetProcAddress_v2);
  functions["cuDriverGetVersion"] = reinterpret_cast<void*>(cuDriverGetVersion);
  const auto found = functions.find(name);
  *function = found == functions.end() ? reinterpret_cast<void*>(not_supported) : found->second;
  if (status) *status = 0;
  return 0;
}
}
