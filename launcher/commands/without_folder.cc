#include "launcher/commands/without_folder.h"

#include "launcher/commands/commands.h"
#include "launcher/protocol/events.h"
#include "launcher/supervisor/trials.h"
#include "launcher/system/printable.h"

namespace lockstep {
namespace {

class WarningPrinter : public JobObserver {
 public:
  explicit WarningPrinter(const std::function<void(const Record&)>& on_record)
      : on_record_(on_record) {}

  absl::Status OnRecord(const Record& record) override {
    if (const auto* fault = EventIn<RunEvent::Fault>(record))
      std::cerr << "Warning: " << OneLine(fault->message) << "\n";
    if (const auto* fallback = EventIn<Fallback>(record)) OnNote(fallback->message);
    on_record_(record);
    return absl::OkStatus();
  }
  void OnFault(absl::Time, const decision::Survived& fault, const Strings&) override {
    std::cerr << OneLine(WarningOf(fault)) << "\n";
  }
  void OnStall(absl::Time, const Failure& stall) override {
    std::cerr << "Warning: " << OneLine(stall.status.message()) << "\n";
  }

  void OnNote(const std::string& text) override { PrintNotes({text}); }

 private:
  const std::function<void(const Record&)>& on_record_;
};

}  // namespace

absl::Status RunWithoutFolder(const WorkerSpec& spec, Machine& machine,
                              const std::function<void(const Record&)>& on_record) {
  WarningPrinter printer(on_record);
  LS_TRY_ASSIGN(const Outcome outcome, SuperviseAfterTrials(spec, machine, printer));
  if (outcome.stop_signal) return absl::CancelledError("stopped by " + *outcome.stop_signal);
  if (outcome.ending->failure) return outcome.ending->failure->status;
  return outcome.ending->too_few_ranks ? absl::UnavailableError("a rank was lost")
                                       : absl::OkStatus();
}

}  // namespace lockstep
