#ifndef LOCKSTEP_TESTS_MODELS_ADAPTERS_H_
#define LOCKSTEP_TESTS_MODELS_ADAPTERS_H_

#include "tests/models/pretrained.h"

namespace lockstep::test {

// Jobs on the PEFT folders in adapters/, which tools/measure/adapter_fixtures.py wrote with PEFT.
class Adapters : public Pretrained {
 protected:
  // Copies that adapter to "peft" and its model to "source", and writes the job with which PEFT
  // trained it on. Gives what Use does, with PEFT's losses and logits.
  Arrays UseAdapter(const std::string& name);

  // Lays `changes` over the adapter's config. A null removes a key.
  static void EditAdapterConfig(const Json& changes);

  // Of job.yaml's model with these settings, on the inputs of the adapter that is in use.
  Array LogitsWith(const Strings& settings) const {
    return Logits(Must(Load(settings)).job, inputs_);
  }

  Array inputs_;
};

}  // namespace lockstep::test

#endif  // LOCKSTEP_TESTS_MODELS_ADAPTERS_H_
