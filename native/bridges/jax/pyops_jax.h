/* The bridge to JAX: handlers for XLA's foreign function interface. Only pyops.jax uses this
 * header.
 */
#ifndef PYOPS_JAX_H
#define PYOPS_JAX_H

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

/* Each runs the pass that XLA's call frame names, and returns null or an error of XLA's. */
void* pyops_jax_on_host(void* frame);
void* pyops_jax_on_gpu(void* frame);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
#endif
