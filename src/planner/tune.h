#pragma once
#ifdef LOWTIDE_TUNE
#include <cstdlib>
#define TUNE(name, value)                                                \
  ([] {                                                                  \
    static const double v = getenv(#name) ? atof(getenv(#name)) : value; \
    return v;                                                            \
  }())
#else
#define TUNE(name, value) (static_cast<double>(value))
#endif
