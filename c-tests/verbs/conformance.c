/* conformance ADDRESS [--exact]: prints what the RDMA device with this IP address answers, one question a line.
 * Two devices of one transport that behave alike print the same text. */
#include "fixture.h"

int main(int count, char **arguments)
{
    device.is_exact = count == 3 && strcmp(arguments[2], "--exact") == 0;
    if (count != 2 + device.is_exact) {
        fprintf(stderr, "usage: %s IP-ADDRESS-OF-A-LOCAL-RDMA-PORT [--exact]\n", arguments[0]);
        return 2;
    }
    open_device(arguments[1]);
    ask_about_resources();
    ask_about_transfers();
    ask_about_connections();
    close_device();
}
