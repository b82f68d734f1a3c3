#include "comm/carrier.h"

#include <algorithm>
#include <array>

#include "core/collective/link_check.h"

namespace lockstep::comm {
namespace {

constexpr const char* kDetour = "host (staged through host memory)";

// Shows the library to the link check. The caller's own deadline ends its waits.
class CarrierCommunicator : public Communicator {
 public:
  CarrierCommunicator(const Group& group, const Carrier::Run& run) : group_(group), run_(run) {}

  int rank() const override { return group_.options().rank; }
  int size() const override { return group_.options().size; }
  void Abort(const absl::Status& /*reason*/) override {}
  absl::StatusOr<Buffer> Allocate(size_t bytes) override { return AllocatePages(bytes); }

  absl::Status AllReduce(void* data, int64_t count, DType dtype) override {
    CHECK(dtype == DType::kI32);
    return run_(kAllReduce, data, data, count * SizeOf(dtype));
  }
  absl::Status Broadcast(void* data, size_t bytes, int root) override {
    CHECK_EQ(root, 0);
    return run_(kBroadcast, data, data, bytes);
  }
  absl::Status AllGather(const void* source, void* target, size_t bytes) override {
    return run_(kAllGather, source, target, bytes);
  }
  absl::Status AllToAll(const void* source, std::span<const size_t> send_bytes, void* target,
                        std::span<const size_t> /*receive_bytes*/) override {
    CHECK_EQ(std::ranges::count(send_bytes, send_bytes.front()), size());
    return run_(kAllToAll, source, target, send_bytes.front());
  }

 private:
  using enum Signature::Kind;

  const Group& group_;
  const Carrier::Run& run_;
};

// Carries the link check's verdict, in transactions.
class GroupRendezvous : public Rendezvous {
 public:
  explicit GroupRendezvous(Group& group) : group_(group) {}

  int rank() const override { return group_.options().rank; }
  int size() const override { return group_.options().size; }
  absl::Status health() const override { return absl::OkStatus(); }
  NetworkLocation location() const override { return group_.options().location; }

  absl::StatusOr<std::vector<std::string>> Exchange(std::string_view name, std::string_view value,
                                                    absl::Duration /*timeout*/) override {
    absl::StatusOr<std::vector<std::string>> values;
    LS_TRY(group_.Transact([&](Group::Connection& connection) {
      return (values = ExchangeOver(*connection.communicator, name, value)).status();
    }));
    return values;
  }

 private:
  Group& group_;
};

// The group carries out the others.
std::vector<Drill> LinkDrillsOf(const Group& group) {
  std::vector<Drill> drills = group.options().drills;
  std::erase_if(drills, [](const Drill& drill) { return drill.kind != Drill::Kind::kLink; });
  return drills;
}

}  // namespace

Carrier::Carrier(Group& group, const std::string& name, Run run)
    : group_(group),
      run_(std::move(run)),
      ladder_({name, kDetour}, /*is_named=*/false),
      drills_(LinkDrillsOf(group), name, [&group](const Drill& drill) {
        group.options().report("drill fired: " + drill.text);
      }) {}

absl::StatusOr<bool> Carrier::Begin(std::string_view call) {
  group_.Begin(call);
  drills_.BeginStep(group_.calls());
  LS_TRY(group_.Barrier());
  if (!is_checked_) LS_TRY(Check());
  return ladder_.name() != kDetour;
}

absl::Status Carrier::Check() {
  GroupRendezvous rendezvous(group_);
  const auto check = [&](const std::string& name) -> absl::Status {
    if (name == kDetour) return absl::OkStatus();
    tap_ = drills_.TapFor(name, group_.options().rank);
    LS_TRY_ASSIGN(const LinkVerdict verdict,
                  CheckLinks(std::make_unique<CarrierCommunicator>(group_, run_), rendezvous,
                             group_.device()));
    return verdict.ToStatus();
  };
  absl::Status rejections;
  LS_TRY(ladder_.Choose(check, rejections));
  if (!rejections.ok()) group_.ReportFault(rejections, "now using " + ladder_.name());
  is_checked_ = true;
  return absl::OkStatus();
}

absl::StatusOr<bool> Carrier::Judge(const Evidence& evidence) {
  absl::Status finding;
  LS_TRY(group_.Transact(
      [&](Group::Connection& connection) { return Weigh(connection, evidence, finding); }));
  if (finding.ok()) return true;
  LS_TRY(group_.NoteFault(ladder_, finding, group_.calls()));
  is_checked_ = false;
  return false;
}

absl::Status Carrier::Weigh(Group::Connection& connection, const Evidence& evidence,
                            absl::Status& finding) const {
  const std::string& name = ladder_.name();
  const GroupOptions& options = group_.options();
  absl::Status own;
  if (!evidence.failure.empty())
    own = absl::InternalError(
        absl::StrCat(name, " failed on rank ", options.rank, ": ", evidence.failure));
  std::vector<Claim> claims = evidence.claims;
  if (!claims.empty()) LS_TRY(connection.checked.AddUp(claims));
  const Summation how = {evidence.dtype, kPieceElements, options.size - 1};
  for (size_t i = 0; i < evidence.results.size() && own.ok(); ++i) {
    own = connection.checked
              .Judge(claims.at(evidence.first_result + i), evidence.results[i], how,
                     "a tensor in " + name)
              .status();
  }
  std::array<uint64_t, 3> totals = {own.ok() ? 0U : 1U, evidence.balance};
  LS_TRY(connection.checked.SumExactly(totals, "the ranks' findings"));
  const auto [complaints, balance, seal] = totals;
  finding = balance == 0
                ? absl::OkStatus()
                : absl::DataLossError("data that " + name + " moved did not match its checksum");
  if (complaints == 0) return absl::OkStatus();
  LS_TRY_ASSIGN(const auto texts,
                ExchangeOver(*connection.communicator, "findings", own.message()));
  finding = absl::DataLossError(*std::ranges::find_if_not(texts, &std::string::empty));
  return absl::OkStatus();
}

}  // namespace lockstep::comm
