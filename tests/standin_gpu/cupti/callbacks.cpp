#include "cupti/callbacks.h"

#include <cupti_version.h>

#include <atomic>
#include <set>

#include "core/base.h"

namespace standin {
namespace {

constexpr CUpti_CallbackId kWholeDomain = UINT32_MAX;

std::atomic<CUpti_CallbackFunc> subscriber = nullptr;
void* subscriber_data = nullptr;
auto& wanted_callbacks = *new std::set<CallId>;

struct CallName {
  CallId id;
  const char* name;
};
constexpr CallName kCallNames[] = {
#include "call_names.inc"  // build.py makes it from CUPTI's headers
};

bool is_wanted(CallId id) {
  std::lock_guard hold(state_lock());
  return wanted_callbacks.contains(id) || wanted_callbacks.contains({id.domain, kWholeDomain});
}

void notify(CallId id, const void* data) {
  const CUpti_CallbackFunc callback = subscriber;
  if (callback && is_wanted(id)) callback(subscriber_data, id.domain, id.number, data);
}

// No context is ever destroyed, so it is right that the callback for that never comes.
bool is_modelled(CallId id) {
  if (id.domain == CUPTI_CB_DOMAIN_RESOURCE) {
    return id.number == CUPTI_CBID_RESOURCE_CONTEXT_CREATED ||
           id.number == CUPTI_CBID_RESOURCE_CONTEXT_DESTROY_STARTING;
  }
  return id.domain == CUPTI_CB_DOMAIN_RUNTIME_API || id.domain == CUPTI_CB_DOMAIN_DRIVER_API;
}

}  // namespace

void notify_call(CallId id, CUpti_ApiCallbackSite site, const char* name) {
  CUpti_CallbackData data{};
  data.callbackSite = site;
  data.functionName = name;
  notify(id, &data);
}

void notify_context_created(CUcontext context) {
  CUpti_ResourceData data{};
  data.context = context;
  notify({CUPTI_CB_DOMAIN_RESOURCE, CUPTI_CBID_RESOURCE_CONTEXT_CREATED}, &data);
}

extern "C" {

CUptiResult cuptiGetVersion(uint32_t* out) {
  *out = setting("STANDIN_GPU_CUPTI_VERSION", CUPTI_API_VERSION);
  return CUPTI_SUCCESS;
}

CUptiResult cuptiGetResultString(CUptiResult result, const char** out) {
  std::lock_guard hold(state_lock());
  if (result == CUPTI_ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED) {
    *out = "CUPTI_ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED";
  } else {
    *out = interned("CUPTI_ERROR_" + std::to_string(result));
  }
  return CUPTI_SUCCESS;
}

CUptiResult cuptiGetCallbackName(CUpti_CallbackDomain domain, uint32_t number, const char** out) {
  for (const CallName& known : kCallNames) {
    if (known.id == CallId{domain, number}) {
      *out = known.name;
      return CUPTI_SUCCESS;
    }
  }
  return CUPTI_ERROR_INVALID_PARAMETER;
}

CUptiResult cuptiSubscribe(CUpti_SubscriberHandle* out, CUpti_CallbackFunc callback, void* data) {
  std::lock_guard hold(state_lock());
  if (subscriber) return CUPTI_ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED;
  subscriber_data = data;
  subscriber = callback;
  *out = reinterpret_cast<CUpti_SubscriberHandle>(&subscriber);
  return CUPTI_SUCCESS;
}

CUptiResult cuptiUnsubscribe(CUpti_SubscriberHandle) {
  std::lock_guard hold(state_lock());
  subscriber = nullptr;
  wanted_callbacks.clear();
  return CUPTI_SUCCESS;
}

CUptiResult cuptiEnableCallback(uint32_t enable, CUpti_SubscriberHandle, CUpti_CallbackDomain domain,
                                CUpti_CallbackId number) {
  const CallId id{domain, number};
  if (!is_modelled(id)) {
    unimplemented(("CUPTI's callback " + std::to_string(number) + " of domain " + std::to_string(domain)).c_str());
  }
  std::lock_guard hold(state_lock());
  if (enable) {
    wanted_callbacks.insert(id);
  } else {
    wanted_callbacks.erase(id);
  }
  return CUPTI_SUCCESS;
}

CUptiResult cuptiEnableDomain(uint32_t enable, CUpti_SubscriberHandle handle, CUpti_CallbackDomain domain) {
  return cuptiEnableCallback(enable, handle, domain, kWholeDomain);
}

}  // extern "C"
}  // namespace standin
