// A double of NCCL, for non-blocking communicators: its entry points.

#include <nccl.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <memory>
#include <string>
#include <thread>
#include <utility>

#include "tests/cuda/doubles/nccl_communicator.h"

namespace lockstep::doubles::nccl {
namespace {

using Communicators = Handles<std::shared_ptr<Communicator>>;

thread_local int group_depth = 0;
thread_local ncclComm_t group_communicator = nullptr;
std::atomic<bool> hangs_in_abort = false;

void CheckNoThreadIsInside() {
  if (hangs_in_abort) Breach("CUDA is unloaded while a thread is inside NCCL");
}

ncclResult_t Issue(const Request& request, ncclComm_t handle, cudaStream_t stream) {
  return Communicator::Enter(handle, [&](Communicator& communicator) {
    if (const ncclResult_t error = communicator.Gather(request, stream); error != ncclSuccess)
      return error;
    if (group_depth == 0) return communicator.Submit();
    const ncclComm_t other = std::exchange(group_communicator, handle);
    if (other != nullptr && other != handle) Breach("the double takes one communicator in a group");
    return ncclSuccess;
  });
}

ncclResult_t Release(ncclComm_t handle, ncclResult_t (Communicator::*end)()) {
  if (handle == nullptr) return ncclSuccess;
  return Communicator::Enter(handle, [&](Communicator& communicator) {
    Communicators::Destroy(handle);
    return (communicator.*end)();
  });
}

}  // namespace

extern "C" {

ncclResult_t ncclGetVersion(int* version) {
  *version = NCCL_VERSION_CODE;
  return ncclSuccess;
}

ncclResult_t ncclGetUniqueId(ncclUniqueId* uniqueId) {
  *uniqueId = {};
  World::NewName().copy(uniqueId->internal, sizeof(uniqueId->internal) - 1);
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int nranks, ncclUniqueId commId, int rank,
                                    ncclConfig_t* config) {
  if (config == nullptr || config->blocking != 0 || IsOn("NCCL_COMM_BLOCKING")) {
    Breach("a blocking NCCL communicator cannot be aborted safely");
  }
  if (group_depth > 0) Breach("the double takes no init in a group");
  const std::string name(commId.internal, strnlen(commId.internal, sizeof(commId.internal)));
  if (!name.starts_with("nccl-")) Breach("a unique id does not come from ncclGetUniqueId");
  *comm = nullptr;
  if (rank < 0 || rank >= nranks) return Warn(ncclInvalidArgument, "the rank is out of range");
  if (const cudaError_t error = StandingError(); error != cudaSuccess) {
    return Warn(ncclUnhandledCudaError, cudaGetErrorString(error));
  }
  [[maybe_unused]] static const int registered = std::atexit(CheckNoThreadIsInside);
  Communicators::Create(comm, std::make_shared<Communicator>(name, nranks, rank));
  if (UsesP2p() && rank == 1 && Setting("nccl_crash")) std::raise(SIGSEGV);
  return ncclInProgress;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* asyncError) {
  *asyncError = Communicator::Enter(comm, std::mem_fn(&Communicator::Poll));
  return ncclSuccess;
}

ncclResult_t ncclAllReduce(const void* sendbuff, void* recvbuff, size_t count,
                           ncclDataType_t datatype, ncclRedOp_t op, ncclComm_t comm,
                           cudaStream_t stream) {
  if (op != ncclSum || !CanSum(datatype)) Breach("the double lacks this reduction");
  return Issue({Kind::kAllReduce, datatype, count, 0, {sendbuff}, {recvbuff}}, comm, stream);
}

ncclResult_t ncclReduce(const void* sendbuff, void* recvbuff, size_t count, ncclDataType_t datatype,
                        ncclRedOp_t op, int root, ncclComm_t comm, cudaStream_t stream) {
  if (op != ncclSum || !CanSum(datatype)) Breach("the double lacks this reduction");
  return Issue({Kind::kReduce, datatype, count, root, {sendbuff}, {recvbuff}}, comm, stream);
}

ncclResult_t ncclBroadcast(const void* sendbuff, void* recvbuff, size_t count,
                           ncclDataType_t datatype, int root, ncclComm_t comm,
                           cudaStream_t stream) {
  return Issue({Kind::kBroadcast, datatype, count, root, {sendbuff}, {recvbuff}}, comm, stream);
}

ncclResult_t ncclAllGather(const void* sendbuff, void* recvbuff, size_t sendcount,
                           ncclDataType_t datatype, ncclComm_t comm, cudaStream_t stream) {
  return Issue({Kind::kAllGather, datatype, sendcount, 0, {sendbuff}, {recvbuff}}, comm, stream);
}

ncclResult_t ncclSend(const void* sendbuff, size_t count, ncclDataType_t datatype, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
  return Issue({Kind::kSend, datatype, count, peer, {sendbuff}, {}}, comm, stream);
}

ncclResult_t ncclRecv(void* recvbuff, size_t count, ncclDataType_t datatype, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
  return Issue({Kind::kRecv, datatype, count, peer, {}, {recvbuff}}, comm, stream);
}

ncclResult_t ncclGroupStart() {
  ++group_depth;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  if (group_depth == 0) return Warn(ncclInvalidUsage, "no group is open");
  if (--group_depth > 0 || group_communicator == nullptr) return ncclSuccess;
  return Communicator::Enter(std::exchange(group_communicator, nullptr),
                             std::mem_fn(&Communicator::Submit));
}

ncclResult_t ncclCommFinalize(ncclComm_t comm) {
  return Communicator::Enter(comm, std::mem_fn(&Communicator::Finalize));
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  const ncclResult_t result = Release(comm, &Communicator::Destroy);
  if (const int64_t seconds = NumberSetting("nccl_slow_destroy", 0)) {
    std::this_thread::sleep_for(std::chrono::seconds(seconds));
    std::fputs("doubles: destroyed\n", stderr);
  }
  return result;
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  const ncclResult_t result = Release(comm, &Communicator::Abort);
  if (Setting("nccl_hang_abort")) hangs_in_abort = true;
  while (hangs_in_abort) pause();
  return result;
}

const char* ncclGetErrorString(ncclResult_t result) {
  static constexpr std::array<const char*, 8> kTexts = {
      "no error",
      "unhandled cuda error",
      "unhandled system error",
      "internal error",
      "invalid argument",
      "invalid usage",
      "remote process exited or there was a network error",
      "NCCL operation in progress"};
  return static_cast<size_t>(result) < kTexts.size() ? kTexts[result] : "unknown result code";
}

// As in NCCL, the text is the process's and not the communicator's.
const char* ncclGetLastError(ncclComm_t /*comm*/) {
  thread_local std::string copy;
  copy = LastError();
  return copy.c_str();
}

}  // extern "C"

}  // namespace lockstep::doubles::nccl
