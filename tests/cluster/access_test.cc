// Who may reach a job, and what they can see.

#include "core/cluster/access.h"

#include <netinet/in.h>
#include <poll.h>
#include <sys/socket.h>

#include <csignal>
#include <thread>

#include "absl/strings/match.h"
#include "core/base/file.h"
#include "core/cluster/rpc/address.h"
#include "tests/cluster/hosts.h"

namespace lockstep::test {
namespace {

class Access : public Hosts {
 protected:
  void SetUp() override { Build(Network::kLoopback); }
  void AwaitCoordinator(const std::string& flags) const {
    WaitUntil([&] {
      return Lockstep(absl::StrCat("status --coordinator ", Address(), flags)).code == 0;
    });
  }
  int port() const { return Must(HostPort::Parse(Address())).port; }
};

template <typename Call>
Fd OnLoopback(Call call, int port) {
  Fd end(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0));
  const sockaddr_in address = {AF_INET, htons(port), {htonl(INADDR_LOOPBACK)}};
  EXPECT_EQ(call(end.get(), reinterpret_cast<const sockaddr*>(&address), sizeof(address)), 0);
  return end;
}

// Passes connections on to a port, and keeps all that goes either way.
class Wiretap {
 public:
  explicit Wiretap(int target) : listener_(OnLoopback(bind, port_)) {
    listen(listener_.get(), SOMAXCONN);
    thread_ = std::jthread([this, target](const std::stop_token& stop) {
      while (!stop.stop_requested()) Relay(target);
    });
  }

  std::string address() const { return absl::StrCat("127.0.0.1:", port_); }
  std::string Stop() {
    thread_ = {};
    return heard_;
  }

 private:
  void Relay(int target) {
    std::vector<pollfd> watched;
    watched.reserve(ends_.size() + 1);
    for (const Fd& end : ends_) watched.push_back({end.get(), POLLIN});
    watched.push_back({listener_.get(), POLLIN});
    poll(watched.data(), watched.size(), 20);
    std::array<char, 1 << 16> bytes{};
    for (size_t i = 0; i < ends_.size(); ++i) {
      if (watched[i].revents == 0) continue;
      const ssize_t count = read(ends_[i].get(), bytes.data(), bytes.size());
      if (count > 0) heard_.append(bytes.data(), count);
      if (count > 0 && send(ends_[i ^ 1].get(), bytes.data(), count, MSG_NOSIGNAL) == count)
        continue;
      ends_[i] = Fd();
      ends_[i ^ 1] = Fd();
    }
    if (watched.back().revents == 0) return;
    ends_.emplace_back(accept4(listener_.get(), nullptr, nullptr, SOCK_CLOEXEC));
    ends_.push_back(OnLoopback(connect, target));
  }

  const int port_ = FreePort();
  const Fd listener_;
  std::vector<Fd> ends_;  // In pairs.
  std::string heard_;
  std::jthread thread_;
};

TEST_F(Access, AnEmptyTokenFileIsRefused) {
  WriteText("empty", "\n");
  EXPECT_THAT(Start("a", "train job.yaml --token-file empty")->Wait().err,
              HasSubstr("empty is empty"));
}

TEST_F(Access, BadFlagsAreRefusedWithTheirFix) {
  const std::map<std::string, std::string> cases = {
      {"--nodes 2", "needs --coordinator"},
      {"--coordinator 127.0.0.1:9", "needs --nodes"},
      {"--nodes 3:2 --coordinator 127.0.0.1:9", "write N or MIN:MAX"},
      {"--nodes 2 --coordinator localhost", "is not HOST:PORT"},
      {"--nodes 2 --coordinator 127.0.0.1:0", "cannot find"},
      {"--nodes 2 --coordinator 127.0.0.1:9 --tls-ca job.yaml", "not in PEM"},
      {"--set cluster.communicator=mpi", "needs Open MPI's mpirun"}};
  for (const auto& [flags, words] : cases) {
    const Result result = Lockstep("train job.yaml " + flags);
    EXPECT_EQ(result.code, 2) << flags;
    EXPECT_THAT(result.err, HasSubstr(words));
  }
}

TEST_F(Access, StrangersAndOtherJobsDisturbNothing) {
  Job job = StartAll(absl::StrCat("train job.yaml", kEndless));
  AwaitGroup(0, 4);
  std::vector<Fd> strangers;
  strangers.reserve(200);
  auto random = SeededRandom();
  for (int i = 0; i < 200; ++i) {
    std::string noise = i % 4 == 0   ? "PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
                        : i % 4 == 1 ? "GET / HTTP/1.1\r\n"
                                     : "";
    for (int n = i % 4 == 3 ? 0 : i * 50; n > 0; --n) noise += static_cast<char>(random());
    send(strangers.emplace_back(OnLoopback(connect, port())).get(), noise.data(), noise.size(),
         MSG_NOSIGNAL | MSG_DONTWAIT);
  }

  WriteText("wrong", "the-token-of-another-job");
  const Result wrong =
      Start("d", absl::StrCat("train job.yaml --token-file wrong", kEndless))->Wait();
  EXPECT_EQ(wrong.code, 2);
  EXPECT_THAT(wrong.err, HasSubstr("the token is not this job's"));
  EXPECT_THAT(Lockstep("status --token-file wrong --coordinator " + Address()).err,
              HasSubstr("the token is not"));
  EXPECT_THAT(Start("d", "train job.yaml")->Wait().err, HasSubstr("train.steps is 25 on d"));
  const Result spare =
      Start("d", absl::StrCat("train job.yaml --set cluster.join_timeout=1s", kEndless))->Wait();
  EXPECT_THAT(spare.err, HasSubstr("has no room for this machine"));

  WriteText("right", absl::StrCat("\xEF\xBB\xBF", kToken, "\r\n"));
  unsetenv("LOCKSTEP_TOKEN");
  EXPECT_THAT(Lockstep("status run-b --token-file right").out, testing::ContainsRegex("3 +c "));
  for (const pid_t worker : WorkerPids()) {
    for (const char* file : {"cmdline", "environ"})
      EXPECT_THAT(ReadText(absl::StrCat("/proc/", worker, "/", file)), Not(HasSubstr(kToken)));
  }
  EXPECT_EQ(Generation(), 1);
  EXPECT_THAT(Faults(), ElementsAre());
  kill(job["a"]->pid(), SIGTERM);
  ExpectAllExit(job, 75);
}

TEST_F(Access, ALocalJobMakesATokenThatOnlyItsOwnerCanRead) {
  const auto launcher = StartEndless(2);
  EXPECT_EQ(Lockstep("status run").code, 0);
  const std::string contact = ReadText("run/.coordinator");
  unsetenv("LOCKSTEP_TOKEN");
  EXPECT_THAT(Lockstep("status --coordinator " + contact.substr(0, contact.find('\n'))).err,
              HasSubstr("the token is not"));
  using std::filesystem::perms;
  EXPECT_EQ(std::filesystem::status("run/.coordinator").permissions(),
            perms::owner_read | perms::owner_write);
}

TEST_F(Access, WhoeverTakesThePortFirstLearnsNothing) {
  WriteText("theirs", "the-token-of-another-user");
  for (const char* flag : {" --token-file theirs", " --insecure"}) {
    const Process coordinator(Command(absl::StrCat("coordinator --listen ", Address(), flag)));
    AwaitCoordinator(flag);
    Wiretap tap(port());
    const Result result = Start("b", "train job.yaml --coordinator " + tap.address())->Wait();
    EXPECT_EQ(result.code, 2);
    EXPECT_THAT(result.err, HasSubstr("another job has the port"));
    const std::string heard = tap.Stop();
    EXPECT_FALSE(absl::StrContains(heard, "optimizer.lr"));
    EXPECT_FALSE(absl::StrContains(heard, kToken));
  }
}

TEST_F(Access, TheTokensCertificateIsTheSameEverywhereAndValidWhateverTheClockSays) {
  WriteText("job.pem", IdentityOf("one").certificate);
  EXPECT_EQ(IdentityOf("one").certificate, ReadText("job.pem"));
  EXPECT_NE(IdentityOf("another").key, IdentityOf("one").key);
  for (const char* seconds : {"1", "30000000000"}) {
    const Result result =
        Process({Tool("openssl"), "verify", "-attime", seconds, "-CAfile", "job.pem", "job.pem"})
            .Wait();
    EXPECT_EQ(result.code, 0) << result.err;
  }
}

TEST_F(Access, TheUsersOwnCertificateServesBesideTheToken) {
  for (const std::string name : {"own", "other"}) {
    ASSERT_EQ(
        Process({Tool("openssl"), "req", "-x509", "-newkey", "ec", "-pkeyopt",
                 "ec_paramgen_curve:P-256", "-noenc", "-subj", "/CN=" + name, "-addext",
                 "subjectAltName=IP:127.0.0.1", "-keyout", name + ".key", "-out", name + ".pem"})
            .Wait()
            .code,
        0);
  }
  const std::string listen = "coordinator --tls-cert own.pem --listen " + Address();
  EXPECT_THAT(Lockstep(listen + " --tls-key other.key").err, HasSubstr("--tls-key"));
  {
    const Process coordinator(Command(listen + " --tls-key own.key"));
    AwaitCoordinator(" --tls-ca own.pem");
    Wiretap tap(port());
    RunAll("train job.yaml --tls-ca own.pem --coordinator " + tap.address());
    const std::string heard = tap.Stop();
    EXPECT_GT(heard.size(), 10'000);
    EXPECT_FALSE(absl::StrContains(heard, "optimizer.lr"));

    // To trust the coordinator's certificate is not to hold the token.
    WriteText("wrong", "the-token-of-another-job");
    const std::string status = "status --tls-ca own.pem --coordinator " + Address();
    EXPECT_THAT(Lockstep(status + " --insecure").err, HasSubstr("the job has a token"));
    const Result wrong = Lockstep(status + " --token-file wrong");
    EXPECT_EQ(wrong.code, 1);
    EXPECT_THAT(wrong.err, HasSubstr("the token is not this job's"));
  }

  const auto server = Start("a", "train job.yaml --overwrite --tls-cert own.pem --tls-key own.key");
  AwaitWords(*server, "1 of 3");
  const Result distrustful =
      Start("b", "train job.yaml --overwrite --tls-ca other.pem --set cluster.join_timeout=1s")
          ->Wait();
  EXPECT_EQ(distrustful.code, 1);
  EXPECT_THAT(distrustful.err, HasSubstr("certificate verify failed"));
}

}  // namespace
}  // namespace lockstep::test
