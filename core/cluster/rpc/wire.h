// Converts the cluster's types to and from the messages of proto/coordinator.proto. Only this
// folder's sources may include it, since generated headers are slow to compile.

#ifndef LOCKSTEP_CORE_CLUSTER_RPC_WIRE_H_
#define LOCKSTEP_CORE_CLUSTER_RPC_WIRE_H_

#include <grpcpp/support/status.h>

#include <string>
#include <vector>

#include "core/cluster/poll.h"
#include "proto/coordinator.pb.h"

namespace lockstep::wire {

v1::Worker Encode(const Member& member);
Member Decode(const v1::Worker& worker);

v1::Outcome Encode(const absl::Status& status);
absl::Status Decode(const v1::Outcome& outcome);

v1::Doing Encode(const RankStatus& status);
RankStatus Decode(const v1::Doing& doing);

v1::BarrierReply Encode(const std::vector<std::string>& values);
std::vector<std::string> Decode(const v1::BarrierReply& reply);

v1::PollRequest Encode(const PollRequest& request);
PollRequest Decode(const v1::PollRequest& request);

v1::PollReply Encode(const PollReply& reply);
PollReply Decode(const v1::PollReply& reply);

v1::StatusReply Encode(const std::vector<RankInfo>& ranks);
std::vector<RankInfo> Decode(const v1::StatusReply& reply);

grpc::Status ToGrpc(const absl::Status& status);
absl::Status FromGrpc(const grpc::Status& status);

}  // namespace lockstep::wire

#endif  // LOCKSTEP_CORE_CLUSTER_RPC_WIRE_H_
