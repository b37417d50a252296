// One line for each call: the device, the kind of call, the function, and its details.
#include <fcntl.h>
#include <stdarg.h>

#include "stand_in.h"

static int log_file;

__attribute__((constructor)) static void open_log(void) {
  log_file = open(getenv("STAND_IN_LOG"), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0644);
}

hipError_t note(int device, const char *kind, const char *call, const char *format, ...) {
  char details[512];
  va_list values;
  va_start(values, format);
  vsnprintf(details, sizeof details, format, values);
  va_end(values);
  dprintf(log_file, "%d\t%s\t%s\t%s\n", device, kind, call, details);
  return hipSuccess;
}

// Every function that the plugin imports and these files lack ends here.
int not_implemented(const char *call) {
  note(current_device, "fault", call, "the stand-in does not have this function");
  return hipErrorNotSupported;
}
