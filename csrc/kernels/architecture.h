// Which architecture's code a GPU runs.
#pragma once

namespace engine {

// That of the kernels in this build for the GPU with this index, as 90 for sm_90, or 0 if there are none. Under
// BERT_ENGINE_EMULATE it is older than the GPU's own. It exists under WITH_CUDA only.
int compiled_architecture(int device);

}  // namespace engine
