// Calls the `lockstep` Python package, for what only the Python ecosystem's own libraries can do.
// python/lockstep/service.py is the other side. Workers never use this.

#ifndef LOCKSTEP_LAUNCHER_PYTHON_PYTHON_H_
#define LOCKSTEP_LAUNCHER_PYTHON_PYTHON_H_

#include <string>
#include <vector>

#include "core/base/file.h"
#include "launcher/system/process.h"
#include "nlohmann/json.hpp"

namespace lockstep {

// A Python process. It ends with this object or with this process, so a signal that stops the
// program also ends any wait for it.
class Python {
 public:
  // Starts LOCKSTEP_PYTHON, or else the Python that our wheel is installed in, or else python3.
  // The `inherited` descriptors keep their numbers. `module` has the Service that answers.
  static absl::StatusOr<Python> Start(std::vector<int> inherited = {},
                                      const std::string& module = "lockstep.service");

  // Calls a method of that Service. An error in the user's input or installation is
  // INVALID_ARGUMENT, and a process that has died is UNAVAILABLE.
  template <typename Result = nlohmann::json>
  absl::StatusOr<Result> Call(const std::string& method, const nlohmann::json& arguments) {
    LS_TRY_ASSIGN(const std::string line, Exchange({{"method", method}, {"arguments", arguments}}));
    try {
      const auto reply = nlohmann::json::parse(line);
      if (reply.contains("error")) return Invalid(reply["error"].get<std::string>());
      return absl::StatusOr<Result>(absl::in_place, reply.at("result").get<Result>());
    } catch (const nlohmann::json::exception&) {
      return absl::UnavailableError(program_ + " gave a malformed reply; install Lockstep again");
    }
  }

 private:
  Python(std::string program, Child child, Fd channel)
      : program_(std::move(program)), child_(std::move(child)), channel_(std::move(channel)) {}
  absl::StatusOr<std::string> Exchange(const nlohmann::json& call);
  absl::Status ExplainEnd();

  std::string program_;
  Child child_;
  Fd channel_;
};

// Starts the service of python/lockstep/pretrained, which may load PyTorch.
absl::StatusOr<Python> StartImporter();

}  // namespace lockstep

#endif  // LOCKSTEP_LAUNCHER_PYTHON_PYTHON_H_
