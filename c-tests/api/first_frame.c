/* On iWARP a peer would miss the loss of a connection on which nothing has arrived, so no message is taken before then.
 * The soft adapter must delay the first frame.
 */
#include "pair.h"

int main(void) {
    open_pair();
    send_pattern(1, 100, 0);
    turn();
    CHECK(counter(&b, "connections") == 1);
    while (b.received == 0) turn();
    close_pair();
}
