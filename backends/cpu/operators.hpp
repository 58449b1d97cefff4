// The requests that the CPU backend serves.
#pragma once

#include "runtime/backend.hpp"

namespace pyops::cpu {

void run(const Context&, const Describe&);
void run(const Context&, const Synchronize&);

void run(const Context&, const Allocate&);
void run(const Context&, const Release&);
void run(const Context&, const Transfer&);

void run(const Context&, const DeformConv&);
void run(const Context&, const DeformConvBackward&);

}  // namespace pyops::cpu
