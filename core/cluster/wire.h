// The cluster's types as proto/coordinator.proto carries them. Only for this folder's sources.

#ifndef LOCKSTEP_CORE_CLUSTER_WIRE_H_
#define LOCKSTEP_CORE_CLUSTER_WIRE_H_

#include <grpcpp/support/status.h>

#include "core/base/fault.h"
#include "core/cluster/member.h"
#include "proto/coordinator.pb.h"

namespace lockstep::wire {

inline v1::Worker Encode(const Member& member) {
  v1::Worker worker;
  worker.set_host(member.id.host);
  worker.set_local_rank(member.id.local_rank);
  worker.set_incarnation(member.incarnation);
  worker.set_pid(member.pid);
  worker.set_device(member.device);
  worker.set_node(member.id.node);
  worker.set_round(member.round);
  return worker;
}

inline Member Decode(const v1::Worker& worker) {
  return {{worker.host(), worker.local_rank(), worker.node()},
          worker.pid(),
          worker.device(),
          worker.incarnation(),
          worker.round()};
}

inline v1::Outcome Encode(const absl::Status& status) {
  v1::Outcome outcome;
  outcome.set_code(static_cast<int>(status.code()));
  outcome.set_message(status.message());
  outcome.set_fault_kind(FaultKindOf(status));
  for (const int rank : FaultRanksOf(status)) outcome.add_fault_ranks(rank);
  return outcome;
}

inline absl::Status Decode(const v1::Outcome& outcome) {
  return AsFault(outcome.fault_kind(),
                 {static_cast<absl::StatusCode>(outcome.code()), outcome.message()},
                 std::vector<int>(outcome.fault_ranks().begin(), outcome.fault_ranks().end()));
}

inline v1::Doing Encode(const RankStatus& status) {
  v1::Doing doing;
  doing.set_step(status.step);
  doing.set_phase(status.phase);
  doing.set_last_collective(status.last_collective);
  doing.set_waits_in(status.waits_in);
  return doing;
}

inline RankStatus Decode(const v1::Doing& doing) {
  return {doing.step(), doing.phase(), doing.last_collective(), doing.waits_in()};
}

inline v1::BarrierReply Encode(const std::vector<std::string>& values) {
  v1::BarrierReply reply;
  std::string& joined = *reply.mutable_values();
  reply.mutable_sizes()->Reserve(static_cast<int>(values.size()));
  for (const std::string& value : values) {
    joined += value;
    reply.add_sizes(value.size());
  }
  return reply;
}

inline std::vector<std::string> Decode(const v1::BarrierReply& reply) {
  std::vector<std::string> values;
  values.reserve(reply.sizes_size());
  std::string_view rest = reply.values();
  for (const uint32_t size : reply.sizes())
    rest.remove_prefix(values.emplace_back(rest.substr(0, size)).size());
  return values;
}

inline grpc::Status ToGrpc(const absl::Status& status) {
  return {static_cast<grpc::StatusCode>(status.code()), std::string(status.message())};
}

inline absl::Status FromGrpc(const grpc::Status& status) {
  return {static_cast<absl::StatusCode>(status.error_code()), status.error_message()};
}

}  // namespace lockstep::wire

#endif  // LOCKSTEP_CORE_CLUSTER_WIRE_H_
