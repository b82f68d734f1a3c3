// Tests that run the real program on several hosts: "a", "b" and "c".

#ifndef LOCKSTEP_TESTS_CLUSTER_HOSTS_H_
#define LOCKSTEP_TESTS_CLUSTER_HOSTS_H_

#include <map>
#include <memory>

#include "tests/support/reproducible_job.h"

namespace lockstep::test {

// As namespaces, each host is like a Debian machine with Docker: it knows its own name as
// 127.0.1.1, and its first address is the same 172.17.0.1 as every other host's.
enum class Network {
  kLoopback,
  kNamespaces,
  kEither,  // Namespaces where they can be made, and loopback elsewhere.
};

inline std::string NameOf(const testing::TestParamInfo<Network>& info) {
  return info.param == Network::kLoopback ? "Loopback" : "Namespaces";
}

inline constexpr const char* kToken = "correct-horse-battery-staple";
inline constexpr const char* kEndless = " --set train.steps=1e9";

class Hosts : public ReproducibleJob {
 protected:
  using Job = std::map<std::string, std::unique_ptr<Process>>;  // By host.

  // Call it from SetUp. It skips the test if namespaces cannot be made.
  void Build(Network network);
  bool has_namespaces() const { return switch_ != nullptr; }

  // `command` as it runs on that host, with kToken.
  Strings On(const std::string& host, const Strings& command) const;
  // Of a coordinator on that host.
  std::string Address(const std::string& host = "a") const;
  // Host a has 2 ranks and the folder "run"; the others have 1 and "run-HOST".
  std::unique_ptr<Process> Start(const std::string& host, const std::string& arguments) const;
  Job StartAll(const std::string& arguments) const;
  std::unique_ptr<Process> StartCoordinator(const std::string& host = "a") const;

  // On loopback, these stop and continue the launcher with its workers.
  void CutOff(const std::string& host, const Process& launcher) const;
  void Reconnect(const std::string& host, const Process& launcher) const;
  // In namespaces: loses all that one host sends to another, or stops losing it.
  void CutLink(const std::string& from, const std::string& to) const;
  void MendLink(const std::string& from, const std::string& to) const;
  // In namespaces: whether other hosts find that name.
  void SetResolves(const std::string& host, bool resolves) const;

  // Each gives host a's result.
  static Result ExpectAllExit(Job& job, int code);
  Result RunAll(const std::string& arguments) const;

  // Sends each host a SIGTERM, and expects all to exit with 75.
  static void Stop(Job& job);
  // Stops the job, resumes it for a few steps, and expects one rank's result.
  void FinishAndExpectUnbroken(Job& job) const;
  // The same for a job that has stopped, from the folder "run" and on one machine.
  void ResumeAloneAndExpectUnbroken(const std::string& arguments = "") const;

  // The step of the folder's newest checkpoint, or 0.
  static int64_t SavedStep(const std::string& folder);
  static int64_t Generation() { return Events("membership").back()["generation"]; }
  static int64_t LastStep(const std::string& folder = "run");
  static void AwaitWords(const Process& process, const std::string& words);
  std::string Tool(const std::string& name) const;  // One of the environment's.

 private:
  void Switch(const std::string& script) const;

  int port_ = 0;
  std::unique_ptr<Process> switch_;
  std::map<std::string, std::unique_ptr<Process>> holders_;
};

// For cases that take other paths or assert other things on each network.
class OnEachNetwork : public Hosts, public testing::WithParamInterface<Network> {
 protected:
  void SetUp() override { Build(GetParam()); }
};

class OnEitherNetwork : public Hosts {
 protected:
  void SetUp() override { Build(Network::kEither); }
};

// One that is free just now, on loopback.
int FreePort();

}  // namespace lockstep::test

#endif  // LOCKSTEP_TESTS_CLUSTER_HOSTS_H_
