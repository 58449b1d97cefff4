// A C function's hold on a backend.
#pragma once

#include "runtime/backend.hpp"

namespace pyops {

// Every request is made within one of these, so that a backend can have whole calls take turns.
class Session : public Context {
 public:
  explicit Session(const Context& context) : Context(context) { mark(true); }
  Session(const Session&) = delete;
  ~Session() { mark(false); }

 private:
  void mark(bool begins) const {
    Failure none;
    if (const auto serve = backend->Entry<Boundary>::serve) serve(*this, Boundary{begins}, none);
  }
};

}  // namespace pyops
