// The commands. Results go to standard output; progress and messages go to standard error.

#ifndef LOCKSTEP_LAUNCHER_COMMANDS_COMMANDS_H_
#define LOCKSTEP_LAUNCHER_COMMANDS_COMMANDS_H_

#include <iostream>
#include <optional>
#include <string>

#include "core/base/passing_error.h"
#include "launcher/preflight/preflight.h"
#include "launcher/system/printable.h"
#include "launcher/system/process.h"

namespace lockstep {

inline ExitCode PrintError(ExitCode code, const absl::Status& error) {
  std::cerr << absl::StrCat("lockstep: ", OneLine(error.message()), "\n");
  return code;
}

// Chooses the exit status for an error from preflight.h, or from joining a job. A scheduler gives
// up on status 2, so only the user's mistakes get it.
inline ExitCode PrintSetupError(const absl::Status& error) {
  return PrintError(MayPass(error) ? ExitCode::kFailed : ExitCode::kBadInput, error);
}

inline void PrintNotes(const Strings& notes) {
  for (const std::string& note : notes) std::cerr << "Note: " << OneLine(note) << "\n";
}

inline std::string WarningOf(const decision::Survived& fault) {
  return absl::StrCat("Warning: ", fault.failure.status.message(),
                      fault.replaced ? "; starting a replacement" : "");
}

struct InitOptions {
  std::string template_name;  // Empty for the default template.
  std::string output = "job.yaml";
};

struct CheckFlags {
  std::optional<uint64_t> device_memory;  // Of each GPU to plan for, in place of this machine.
  bool json = false;
};

struct TrainFlags {
  std::string output;
  bool overwrite = false;
  bool profile = false;
  bool resume = false;
};

struct EvalOptions {
  bool json = false;
};

struct PredictOptions {
  std::string inputs;
  std::string output;  // Empty for standard output.
};

// Those that are set take precedence over the model's generation_config.json.
struct DecodingFlags {
  std::optional<int64_t> max_new_tokens;
  std::optional<double> temperature;  // 0 always takes the likeliest token.
  std::optional<int64_t> top_k;       // 0 keeps all tokens.
  std::optional<double> top_p;
  std::optional<double> repetition_penalty;
  std::optional<uint64_t> seed;
};

struct GenerateOptions {
  std::optional<std::string> prompt;      // Exactly one of these two is set.
  std::optional<std::string> prompt_ids;  // "1,2,3"
  bool chat = false;
  std::optional<std::string> system;  // Only with `chat`.
  DecodingFlags decoding;
};

struct ChatOptions {
  std::optional<std::string> system;
  DecodingFlags decoding;
};

struct ExportOptions {
  std::string output;  // Empty for the run's `huggingface` folder.
  DType dtype = DType::kF32;
};

struct ReportOptions {
  Strings folders;     // At least one.
  std::string output;  // Empty for report.html in the first folder.
};

struct DoctorOptions {
  bool json = false;
};

struct BenchOptions {
  std::string collective;
  std::optional<int64_t> min_bytes;
  std::optional<int64_t> max_bytes;
  int factor = 2;
  int iterations = 20;
  int warmups = 5;
  std::string communicator;
  bool json = false;
};

// The registry gains the job's plugins.
ExitCode TrainCommand(Registry& registry, const JobOptions& job, const TrainFlags& options);
ExitCode CheckCommand(Registry& registry, const JobOptions& job, const CheckFlags& options);
ExitCode EvalCommand(Registry& registry, const JobOptions& job, const EvalOptions& options);
ExitCode PredictCommand(Registry& registry, const JobOptions& job, const PredictOptions& options);
ExitCode ChatCommand(Registry& registry, const JobOptions& job, const ChatOptions& options);
ExitCode GenerateCommand(Registry& registry, const JobOptions& job, const GenerateOptions& options);
ExitCode ExportCommand(Registry& registry, const JobOptions& job, const ExportOptions& options);
ExitCode ReportCommand(const ReportOptions& options);
ExitCode DoctorCommand(Registry& registry, const JobOptions& job, const DoctorOptions& options);
ExitCode BenchCommand(Registry& registry, JobOptions job, const BenchOptions& options);
ExitCode StatusCommand(const std::string& folder, const ClusterFlags& flags);
ExitCode CoordinatorCommand(const std::string& listen, const ClusterFlags& flags);
ExitCode InitCommand(const Registry& registry, const InitOptions& options);
ExitCode SchemaCommand(Registry& registry, const Strings& plugins);
ExitCode VersionCommand(Registry& registry, std::string_view commit);

}  // namespace lockstep

#endif  // LOCKSTEP_LAUNCHER_COMMANDS_COMMANDS_H_
