// What the stand-in driver shares with the stand-in runtime.
#include <stddef.h>

int stand_in_context(void);                  // makes this process's context; a CUDA error code
int stand_in_allocate(void **, size_t);      // a CUDA error code
void stand_in_free(void *);
size_t stand_in_capacity(void);
size_t stand_in_used(void);
double stand_in_clock_ms(void);
extern int stand_in_sticky_error;            // of a kernel: every later synchronisation reports it
