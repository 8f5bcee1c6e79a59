// Every pass of every rule. Both back ends and the bindings are made from this list.
#pragma once

#include "kernels/rules/adamw.h"
#include "kernels/rules/lamb.h"
#include "kernels/rules/muon.h"

#define FOR_EACH_OPTIMIZER_PASS(X) \
  X(AdamW) X(LambMoments) X(LambWeights) X(MuonMomentum) X(MuonNormalize) X(MuonWeights)
