// A kernel's first call may come while a graph is being captured. For as long as this object lives,
// its thread may load code and allocate memory without ending that capture.
#pragma once

#include "common/gpu/device.hpp"

namespace gemmery::existing {

class RelaxedCapture {
 public:
  RelaxedCapture() { (void)GEMMERY_RUNTIME(ThreadExchangeStreamCaptureMode)(&mode_); }
  RelaxedCapture(const RelaxedCapture&) = delete;
  ~RelaxedCapture() { (void)GEMMERY_RUNTIME(ThreadExchangeStreamCaptureMode)(&mode_); }

 private:
  GEMMERY_RUNTIME(StreamCaptureMode) mode_ = GEMMERY_RUNTIME(StreamCaptureModeRelaxed);
};

}  // namespace gemmery::existing
