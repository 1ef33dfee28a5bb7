// Stands in for torch's header of this name. CUDAStream.h says why.
#pragma once
