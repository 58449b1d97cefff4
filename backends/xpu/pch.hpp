// Precompiled for the module. Files still include what they use: -Db_pch=false must build.
#include <cmath>
#include <optional>

#include "runtime/backend.hpp"
#include "xpu/device/card.hpp"
