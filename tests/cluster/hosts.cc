#include "tests/cluster/hosts.h"

#include <netinet/in.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <csignal>
#include <fstream>

#include "absl/strings/match.h"
#include "absl/strings/substitute.h"
#include "core/base/file.h"
#include "core/state/checkpoint_directory.h"

namespace lockstep::test {
namespace {

constexpr std::array kHosts = {"a", "b", "c"};

std::string IpOf(const std::string& host) { return absl::StrCat("10.77.0.", host[0] - 'a' + 1); }

void MustRun(const Strings& command) {
  const Result result = Process(command).Wait();
  if (result.code != 0) throw std::runtime_error(command.back() + ": " + result.err);
}

// Its namespaces last as long as it does, which is no longer than the test.
std::unique_ptr<Process> HoldNamespaces() {
  auto holder = std::make_unique<Process>(Strings{"setpriv", "--pdeathsig", "KILL", "unshare",
                                                  "--net", "--uts", "--mount", "sleep", "1h"});
  WaitUntil([&] { return ReadText(absl::StrCat("/proc/", holder->pid(), "/comm")) == "sleep\n"; });
  return holder;
}

// Whether `bind` or `connect` succeeds at that port of loopback.
template <typename Call>
bool Reach(Call call, int port) {
  const sockaddr_in address = {AF_INET, htons(port), {htonl(INADDR_LOOPBACK)}};
  return call(Fd(socket(AF_INET, SOCK_STREAM, 0)).get(),
              reinterpret_cast<const sockaddr*>(&address), sizeof(address)) == 0;
}

// Keeps other tests off a port for as long as this process lives, even while nothing listens on it.
bool Reserve(int port) {
  static std::vector<Fd> reservations;
  sockaddr_un address = {AF_UNIX};
  absl::StrCat("lockstep-test-port-", port)
      .copy(address.sun_path + 1, sizeof(address.sun_path) - 1);
  Fd& name = reservations.emplace_back(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0));
  if (bind(name.get(), reinterpret_cast<const sockaddr*>(&address), sizeof(address)) == 0)
    return true;
  reservations.pop_back();
  return false;
}

void SignalAll(const Process& launcher, int signal) {
  for (const pid_t worker : ChildrenOf(launcher.pid())) kill(worker, signal);
  kill(launcher.pid(), signal);
}

}  // namespace

// Below the range that the system hands out, so that no connection takes it meanwhile.
int FreePort() {
  static int next = getpid() % 500 * 20;
  while (true) {
    const int port = 10000 + next++ % 10000;
    if (Reserve(port) && Reach(bind, port)) return port;
  }
}

void Hosts::Build(Network network) {
  NoteRanks(4);
  port_ = FreePort();
  setenv("LOCKSTEP_TOKEN", kToken, /*replace=*/1);
  setenv("HOME", std::filesystem::current_path().c_str(), /*replace=*/1);  // For Open MPI.
  if (network == Network::kLoopback) return;
  setenv("PATH", "/usr/sbin:/usr/bin:/sbin:/bin", /*replace=*/1);
  const Result probe =
      Process({"sh", "-c", "unshare --net --uts --mount ip link add hub type bridge"}).Wait();
  if (probe.code != 0 && network == Network::kEither) return;
  if (probe.code != 0) GTEST_SKIP() << "network namespaces need root and iproute2: " << probe.err;

  switch_ = HoldNamespaces();
  Switch("ip link add hub type bridge && ip link set hub up");
  WriteText("nsswitch.conf", "passwd: files\ngroup: files\nhosts: files\n");
  for (const std::string host : kHosts) holders_[host] = HoldNamespaces();
  SetResolves("a", true);
  for (const std::string host : kHosts) {
    Switch(absl::Substitute(
        "ip link add to-$0 master hub type veth peer name eth0 netns $1 && ip link set to-$0 up",
        host, holders_[host]->pid()));
    MustRun(On(host, {"sh", "-ec",
                      absl::Substitute(R"(
        echo $0 >/proc/sys/kernel/hostname
        mount --bind hosts-$0 /etc/hosts
        mount --bind nsswitch.conf /etc/nsswitch.conf
        ip link set lo up
        ip link add docker0 index 2000 type bridge
        ip address add 172.17.0.1/16 dev docker0
        ip link set docker0 up
        ip route add default dev docker0
        ip address add $1/24 dev eth0
        ip link set eth0 up)",
                                       host, IpOf(host))}));
  }
}

void Hosts::Switch(const std::string& script) const {
  MustRun({"nsenter", absl::StrCat("--target=", switch_->pid()), "--net", "sh", "-c", script});
}

void Hosts::SetResolves(const std::string& host, bool resolves) const {
  for (const std::string reader : kHosts) {
    std::ofstream file("hosts-" + reader);  // In place, as it is mounted.
    file << "127.0.0.1 localhost\n127.0.1.1 " << reader << "\n";
    for (const std::string other : kHosts) {
      file << IpOf(other) << " job-" << other[0] - 'a' << ".pods\n";
      if (other != reader && (resolves || other != host))
        file << IpOf(other) << " " << other << "\n";
    }
  }
}

Strings Hosts::On(const std::string& host, const Strings& command) const {
  Strings all = {"env", "LOCKSTEP_HOST_NAME=" + host};
  if (has_namespaces()) {
    // A mount namespace has a working folder of its own, which is the test's.
    all = {"nsenter", absl::StrCat("--target=", holders_.at(host)->pid()),
           "--net",   "--uts",
           "--mount", "--wd"};
  }
  all.insert(all.end(), command.begin(), command.end());
  return all;
}

std::string Hosts::Address(const std::string& host) const {
  return absl::StrCat(has_namespaces() ? host : "127.0.0.1", ":", port_);
}

std::unique_ptr<Process> Hosts::Start(const std::string& host, const std::string& arguments) const {
  const auto unless_given = [&](const std::string& flag, const std::string& value) {
    return absl::StrContains(arguments, flag) ? "" : absl::StrCat(flag, value);
  };
  const bool trains = arguments.starts_with("train");
  auto launcher = std::make_unique<Process>(On(
      host, Command(absl::StrCat(
                arguments, unless_given(" -n ", host == "a" ? "2" : "1"),
                unless_given(" --nodes ", "3"), unless_given(" --coordinator ", Address()),
                trains ? unless_given(" --output ", host == "a" ? "run" : "run-" + host) : ""))));
  // On loopback the address is every host's, and the first to come serves it.
  if (host == "a" && !has_namespaces() && !absl::StrContains(arguments, "--coordinator")) {
    WaitUntil([&] { return !IsAlive(launcher->pid()) || Reach(connect, port_); });
  }
  return launcher;
}

Hosts::Job Hosts::StartAll(const std::string& arguments) const {
  Job job;
  for (const std::string host : kHosts) job[host] = Start(host, arguments);
  return job;
}

std::unique_ptr<Process> Hosts::StartCoordinator(const std::string& host) const {
  auto coordinator =
      std::make_unique<Process>(On(host, Command("coordinator --listen " + Address(host))));
  WaitUntil([&] {
    return Process(On(host, Command("status --coordinator " + Address(host)))).Wait().code == 0;
  });
  return coordinator;
}

void Hosts::CutOff(const std::string& host, const Process& launcher) const {
  has_namespaces() ? Switch(absl::StrCat("ip link set to-", host, " nomaster"))
                   : SignalAll(launcher, SIGSTOP);
}

void Hosts::Reconnect(const std::string& host, const Process& launcher) const {
  has_namespaces() ? Switch(absl::StrCat("ip link set to-", host, " master hub"))
                   : SignalAll(launcher, SIGCONT);
}

// The frames go to a hardware address that nobody has, so the sender gets no error.
void Hosts::CutLink(const std::string& from, const std::string& to) const {
  MustRun(On(from, {"ip", "neighbour", "replace", IpOf(to), "lladdr", "02:00:00:00:00:01", "dev",
                    "eth0"}));
}

void Hosts::MendLink(const std::string& from, const std::string& to) const {
  MustRun(On(from, {"ip", "neighbour", "delete", IpOf(to), "dev", "eth0"}));
}

Result Hosts::ExpectAllExit(Job& job, int code) {
  std::map<std::string, Result> results;
  for (const auto& [host, launcher] : job) {
    results[host] = launcher->Wait();
    EXPECT_EQ(results[host].code, code) << host << ": " << results[host].err;
  }
  job.clear();
  return results["a"];
}

Result Hosts::RunAll(const std::string& arguments) const {
  Job job = StartAll(arguments);
  return ExpectAllExit(job, 0);
}

void Hosts::Stop(Job& job) {
  for (const auto& [host, launcher] : job) kill(launcher->pid(), SIGTERM);
  ExpectAllExit(job, 75);
}

void Hosts::FinishAndExpectUnbroken(Job& job) const {
  Stop(job);
  const std::string length = absl::StrCat(" --set train.steps=", LastStep() + 3);
  RunAll(absl::StrCat("train job.yaml --resume", length));
  ExpectUnbroken(length);
  for (const char* folder : {"run-b", "run-c"}) {
    EXPECT_TRUE(ReadText(absl::StrCat(folder, "/model.safetensors")) ==
                ReadText("run/model.safetensors"));
  }
}

void Hosts::ResumeAloneAndExpectUnbroken(const std::string& arguments) const {
  const std::string longer =
      absl::StrCat(arguments, " --set train.steps=", std::max(LastStep(), SavedStep("run")) + 3);
  EXPECT_THAT(ResumeToEnd(1, longer), HasSubstr("Resuming after step"));
  ExpectUnbroken(longer);
}

int64_t Hosts::SavedStep(const std::string& folder) {
  const std::vector<int64_t> steps = CheckpointDirectory(folder + "/checkpoints").Steps();
  return steps.empty() ? 0 : steps.front();
}

int64_t Hosts::LastStep(const std::string& folder) {
  const std::string text = ReadFile(folder + "/metrics.jsonl", 1 << 30).value_or("");
  const size_t line =
      text.rfind("{\"event\":\"step\"", std::max<size_t>(text.rfind('\n') + 1, 1) - 1);
  return line == std::string::npos
             ? 0
             : Json::parse(text.substr(line, text.find('\n', line) - line))["step"].get<int64_t>();
}

void Hosts::AwaitWords(const Process& process, const std::string& words) {
  try {
    WaitUntil([&] { return absl::StrContains(process.ErrorsSoFar(), words); });
  } catch (const std::exception&) {
    throw std::runtime_error(
        absl::StrCat("no '", words, "' in: ", process.ErrorsSoFar().substr(0, 2000)));
  }
}

std::string Hosts::Tool(const std::string& name) const {
  return std::filesystem::canonical(start_folder_ / "external/env" / name);
}

}  // namespace lockstep::test
