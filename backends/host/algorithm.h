#ifndef LOCKSTEP_BACKENDS_HOST_ALGORITHM_H_
#define LOCKSTEP_BACKENDS_HOST_ALGORITHM_H_

namespace lockstep::host {

// The algorithm of an all-reduce. All but kRing and kHierarchical add in rank order, and so give
// the same bits. Across machines, kAuto may choose a hierarchical sum.
enum class Algorithm {
  kAuto,          // Chooses by the data's size and the topology.
  kOneDevice,     // The first rank sums everything: two hops, however many ranks there are.
  kRing,          // Each rank talks to its two neighbours only.
  kHierarchical,  // Sums inside each machine, then in a ring of the machines' first ranks.
};

}  // namespace lockstep::host

#endif  // LOCKSTEP_BACKENDS_HOST_ALGORITHM_H_
