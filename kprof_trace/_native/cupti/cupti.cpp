// Lets Python steer the client of CUPTI. Python loads CUPTI itself, and says what it is to record.
#include "python.h"

#ifdef __linux__
#include <nanobind/stl/string.h>
#include <nanobind/stl/unordered_map.h>

#include "cupti/client.h"
#include "journal/journals.h"
#endif

void kprof::bind_cupti([[maybe_unused]] nb::module_& module) {
#ifdef __linux__
  using cupti::Client;
  using journal::Slot;
  using WithoutGil = nb::call_guard<nb::gil_scoped_release>;
  const auto address = [](auto* function) { return reinterpret_cast<uintptr_t>(function); };
  pthread_atfork(nullptr, nullptr, Client::forget);
  module.attr("CUPTI_BUFFER_CALLBACKS") = nb::make_tuple(address(Client::lend), address(Client::take_back));
  module.attr("CUPTI_RAW_CLOCK") = address(Client::raw_clock);
  module.attr("CUPTI_DEFAULT_CLOCK") = address(Client::default_clock);
  module.def("start_cupti", [](uintptr_t flush, uintptr_t next, uintptr_t dropped, cupti::CallNames names) {
    using cupti::Functions;
    const Functions functions{reinterpret_cast<decltype(Functions::flush_all)>(flush),
                              reinterpret_cast<decltype(Functions::get_next_record)>(next),
                              reinterpret_cast<decltype(Functions::get_num_dropped_records)>(dropped)};
    Client::the().start(functions, std::move(names), static_cast<journal::Ring&>(journal::store_of(Slot::kRing)));
  });
  module.def("stop_cupti", [] { Client::the().stop(); }, WithoutGil());
  module.def("open_cupti_output", [](Slot slot) { Client::the().open(journal::store_of(slot)); });
  module.def("close_cupti_output", [](Slot slot) { Client::the().close(journal::store_of(slot)); });
  module.def("flush_cupti", [](bool is_forced) { Client::the().flush(is_forced); }, WithoutGil());
  module.def("is_capture_open", [] { return Client::the().is_capturing(); });
#endif
}
