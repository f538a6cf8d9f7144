// A stand-in for Kubernetes' pause: it has that one's messages, and asks the same of the C library.
// With NEEDS_SOCKET it is a variant that the short seccomp profile is not enough for.
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

static void on_signal(int number) {
  if (number != SIGCHLD) {
    psignal(number, "Shutting down, got signal");
    exit(0);
  }
  while (waitpid(-1, NULL, WNOHANG) > 0) {
  }
}

int main(void) {
#ifdef NEEDS_SOCKET
  if (socket(AF_UNIX, SOCK_STREAM, 0) < 0) return 255; // As runc fails.
#endif
  if (getpid() != 1) fputs("Warning: pause should be the first process\n", stderr);
  struct sigaction action = {.sa_handler = on_signal};
  if (sigaction(SIGTERM, &action, NULL) || sigaction(SIGCHLD, &action, NULL)) return 1;
  while (1) pause();
}
