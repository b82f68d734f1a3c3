// Compiles the general ops' bodies for the GPU. The tests compile this same file for the CPU.

#include "backends/cuda/kernels/general.h"
#include "backends/cuda/kernels/launch.cuh"

namespace lockstep::cuda {

EACH(one_lane::OnWalk<general::MapBody<1>>);
EACH(one_lane::OnWalk<general::MapBody<2>>);
EACH(one_lane::OnWalk<general::MapBody<3>>);
EACH(one_lane::OnWalk<general::MapBody<4>>);
EACH(one_lane::OnWalk<general::CopyBody>);
EACH(one_lane::OnWalk<general::ReduceBody>);
EACH(one_lane::OnWalk<general::ResampleBody>);
EACH(one_lane::OnWalk<general::CumulativeSumBody>);
EACH(one_lane::OnWalk<general::GatherBody>);
EACH(one_lane::OnWalk<general::ScatterBody>);
EACH(one_lane::OnWalk<general::DrawBody>);
EACH(one_lane::OnWalk<general::ToIndicesBody>);
EACH(one_lane::OnWalk<general::FromIndicesBody>);

}  // namespace lockstep::cuda
