// Precompiled for each module. Files still include what they use: -Db_pch=false must build.
#include <functional>
#include <numeric>
#include <span>
#include <vector>

#include "cpu/primitives/stream.hpp"
#include "runtime/threads.hpp"
#include "runtime/workspace.hpp"
