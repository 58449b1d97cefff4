// Precompiled for libpyops. Files still include what they use: -Db_pch=false must build.
#include <cmath>

#include "runtime/call.hpp"
