#include "comm/c_interface.h"

#include <algorithm>
#include <cstdio>

#include "absl/strings/str_split.h"
#include "backends/host/host_backend.h"
#include "comm/carrier.h"
#include "comm/sum.h"
#include "core/collective/link_check.h"

struct LockstepGroup {
  const char* Answer(const absl::Status& status) {
    if (status.ok()) return nullptr;
    error = status.message();
    return error.c_str();
  }

  const char* Move(const char* call,
                   absl::FunctionRef<absl::Status(lockstep::Communicator&)> move) {
    group->Begin(call);
    return Answer(
        group->Transact([&](auto& connection) { return move(*connection.communicator); }));
  }

  lockstep::Registry registry;
  std::optional<lockstep::comm::Group> group;
  std::optional<lockstep::comm::Carrier> carrier;
  std::string error;
};

namespace lockstep::comm {
namespace {

DType FloatNamed(std::string_view name) {
  for (const DType dtype : {DType::kF32, DType::kBF16, DType::kF16}) {
    if (name == DTypeName(dtype)) return dtype;
  }
  CHECK_EQ(name, DTypeName(DType::kF64));
  return DType::kF64;
}

// Keeps the drills that concern the group, with its own numbers for their ranks.
absl::StatusOr<std::vector<Drill>> DrillsOf(const LockstepSettings& settings) {
  const std::span members(settings.world_ranks, settings.size);
  const auto renumber = [&](int& rank) {
    rank = static_cast<int>(std::ranges::find(members, rank) - members.begin());
    return rank < settings.size;
  };
  std::vector<Drill> drills;
  for (const std::string_view text : absl::StrSplit(settings.drills, ' ', absl::SkipEmpty())) {
    LS_TRY_ASSIGN(Drill drill,
                  ParseDrill(std::string(text), settings.world_size, "LOCKSTEP_DRILL="));
    const bool is_link = drill.kind == Drill::Kind::kLink;
    if (!is_link && drill.kind != Drill::Kind::kSlow) {
      return Invalid(
          "LOCKSTEP_DRILL=", text,
          ": that drill needs the trainer; this back end takes those of links, and slow");
    }
    if (renumber(drill.rank) && (!is_link || renumber(drill.from))) drills.push_back(drill);
  }
  return drills;
}

absl::Status Connect(LockstepGroup& handle, const LockstepSettings& settings) {
  GroupOptions options = {.rank = settings.rank,
                          .size = settings.size,
                          .location = {settings.machine, settings.store_address,
                                       settings.own_address, settings.has_remote_peers},
                          .token = settings.token,
                          .timeout = absl::Seconds(settings.timeout_seconds),
                          .share = [share = settings.share](const std::string& text)
                              -> absl::StatusOr<std::vector<std::string>> {
                            const char* answer = nullptr;
                            share(text.c_str(), &answer);
                            if (answer == nullptr)
                              return absl::UnavailableError("the store failed");
                            return absl::StrSplit(answer, ' ');
                          },
                          .report =
                              [label = std::string(settings.label)](std::string_view line) {
                                std::fputs(absl::StrCat(label, line, "\n").c_str(), stderr);
                              }};
  LS_TRY_ASSIGN(options.drills, DrillsOf(settings));
  RegisterHostBackend(handle.registry);
  return handle.group.emplace(handle.registry, std::move(options)).Connect();
}

}  // namespace
}  // namespace lockstep::comm

using lockstep::Communicator;
using lockstep::comm::FloatNamed;

// NOLINTBEGIN(readability-identifier-naming)

LockstepGroup* lockstep_open() { return new LockstepGroup; }

const char* lockstep_connect(LockstepGroup* group, const LockstepSettings* settings) {
  return group->Answer(lockstep::comm::Connect(*group, *settings));
}

void lockstep_tend(LockstepGroup* group, const char* site) { group->group->Tend(site); }

void lockstep_abort(LockstepGroup* group) { group->group->Abort(); }

void lockstep_close(LockstepGroup* group) {
  if (group->group) group->group->Summarize();
  delete group;
}

const char* lockstep_barrier(LockstepGroup* group, const char* call) {
  group->group->Begin(call);
  return group->Answer(group->group->Barrier());
}

const char* lockstep_sum(LockstepGroup* group, const char* call, const void* source, void* target,
                         int64_t count, const char* dtype, bool scatters, int divisor) {
  group->group->Begin(call);
  return group->Answer(
      Run(*group->group, {static_cast<const char*>(source), static_cast<char*>(target), count,
                          FloatNamed(dtype), scatters, divisor}));
}

const char* lockstep_broadcast(LockstepGroup* group, const char* call, void* data, size_t bytes,
                               int root) {
  return group->Move(call, [&](Communicator& ranks) { return ranks.Broadcast(data, bytes, root); });
}

const char* lockstep_all_gather(LockstepGroup* group, const char* call, const void* source,
                                void* target, size_t bytes) {
  return group->Move(call,
                     [&](Communicator& ranks) { return ranks.AllGather(source, target, bytes); });
}

const char* lockstep_all_to_all(LockstepGroup* group, const char* call, const void* source,
                                const size_t* send_bytes, void* target,
                                const size_t* receive_bytes) {
  return group->Move(call, [&](Communicator& ranks) {
    const size_t size = ranks.size();
    return ranks.AllToAll(source, {send_bytes, size}, target, {receive_bytes, size});
  });
}

void lockstep_add_carrier(LockstepGroup* group, const char* name,
                          void (*run)(const char*, const void*, void*, size_t, const char**)) {
  using enum lockstep::Signature::Kind;
  group->carrier.emplace(*group->group, name,
                         [run](auto kind, auto source, auto target, auto bytes) {
                           const char* answer = "it was interrupted";
                           run(kind == kAllReduce   ? "all_reduce"
                               : kind == kBroadcast ? "broadcast"
                               : kind == kAllGather ? "all_gather"
                                                    : "all_to_all",
                               source, target, bytes, &answer);
                           return *answer == '\0' ? absl::OkStatus() : absl::InternalError(answer);
                         });
}

const char* lockstep_carrier_begin(LockstepGroup* group, const char* call, bool* is_in_use) {
  const absl::StatusOr<bool> result = group->carrier->Begin(call);
  *is_in_use = result.value_or(false);
  return group->Answer(result.status());
}

const char* lockstep_carrier_judge(LockstepGroup* group, const char* failure, uint64_t balance,
                                   const double* claims, size_t pieces, const double* results,
                                   size_t first_result, size_t result_count, const char* dtype,
                                   bool* is_right) {
  lockstep::comm::Carrier::Evidence evidence = {
      failure, balance, {}, {results, result_count}, first_result, FloatNamed(dtype)};
  for (size_t i = 0; i < pieces; ++i) evidence.claims.push_back({claims[2 * i], claims[2 * i + 1]});
  const absl::StatusOr<bool> result = group->carrier->Judge(evidence);
  *is_right = result.value_or(false);
  return group->Answer(result.status());
}

void lockstep_carrier_tap(LockstepGroup* group, int from, void* data, size_t bytes) {
  group->carrier->Tap(from, static_cast<char*>(data), bytes);
}

int64_t lockstep_piece_elements() { return lockstep::kPieceElements; }

double lockstep_link_timeout_seconds() { return absl::ToDoubleSeconds(lockstep::LinkTimeout()); }

// NOLINTEND(readability-identifier-naming)
