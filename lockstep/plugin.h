// Public: all that a plugin is written against. docs/dev/plugins.md is the guide.

#ifndef LOCKSTEP_LOCKSTEP_PLUGIN_H_
#define LOCKSTEP_LOCKSTEP_PLUGIN_H_

#include "lockstep/compiler.h"

// IWYU pragma: begin_exports
#include "core/base/params.h"
#include "core/collective/communicator.h"
#include "core/device/checksum.h"
#include "core/device/device.h"
#include "core/graph/autodiff.h"
#include "core/graph/kernel.h"
#include "core/model/layer.h"
#include "core/model/optimizer.h"
#include "core/plugin/plugin.h"
#include "ops/layers/layout.h"
// IWYU pragma: end_exports

#endif  // LOCKSTEP_LOCKSTEP_PLUGIN_H_
