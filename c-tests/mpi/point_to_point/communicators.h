/* Contexts: freed and reused communicators, intercommunicators, and communicators made from groups. */
#include "pair.h"

/* `partner` is the rank in `comm` of the world rank `source`. */
static void exchange_on(MPI_Comm comm, int partner, int source, size_t size, int tag)
{
    MPI_Status status;
    char *out = create_payload(size, tag), *in = create_guarded_buffer(size);
    MPI_Sendrecv(out, size, MPI_BYTE, partner, tag, in, size, MPI_BYTE, tag % 2 ? MPI_ANY_SOURCE : partner, tag, comm, &status);
    verify_status(&status, partner, tag, size);
    consume_payload(in, size, source, tag);
    free(out);
}

/* The next communicator must not take the context of one whose requests are pending. */
static void check_freed_communicator(void)
{
    FOR_EACH(size_t, size, protocol_sizes) {
        MPI_Comm freed, successor;
        MPI_Request request;
        MPI_Status status;
        char *buffer = is_sender ? create_payload(size, 0) : create_guarded_buffer(size);
        MPI_Comm_dup(WORLD, &freed);
        if (is_sender)
            MPI_Ssend_init(buffer, size, MPI_BYTE, peer, 0, freed, &request);
        else
            MPI_Irecv(buffer, size, MPI_BYTE, MPI_ANY_SOURCE, MPI_ANY_TAG, freed, &request);
        MPI_Comm_free(&freed);
        MPI_Comm_dup(WORLD, &successor);
        exchange_on(successor, peer, peer, 100, 1);
        if (is_sender)
            MPI_Start(&request);
        MPI_Wait(&request, &status);
        if (is_sender)
            MPI_Request_free(&request);
        is_sender ? free(buffer) : consume_message(buffer, &status, size, 0);
        MPI_Comm_free(&successor);
    }
}

/* Each reuse of the context has another order of ranks, and its first message can precede its creation. */
static void check_context_reuse(void)
{
    for (int round = 0; round < 20 + 5 * volume; round++) {
        MPI_Comm comm;
        bool is_reversed = round % 3 == 1;
        if (round % 3 == 0)
            MPI_Comm_dup(WORLD, &comm);
        else
            MPI_Comm_split(WORLD, 0, is_reversed ? -rank : rank, &comm);
        exchange_on(comm, is_reversed ? ranks - 1 - peer : peer, peer, protocol_sizes[round % LENGTH(protocol_sizes)], round);
        require_no_message(comm);
        MPI_Comm_free(&comm);
    }
}

/* The same source and tag on many communicators, received in reverse order. */
static void check_separate_contexts(void)
{
    enum { COUNT = 20 };
    MPI_Comm comms[COUNT];
    MPI_Request requests[COUNT];
    int indexes[COUNT];
    for (int index = 0; index < COUNT; index++) {
        indexes[index] = index;
        MPI_Comm_dup(WORLD, &comms[index]);
        MPI_Isend(&indexes[index], 1, MPI_INT, peer, 0, comms[index], &requests[index]);
    }
    for (int index = COUNT - 1, received; index >= 0; index--) {
        MPI_Recv(&received, 1, MPI_INT, MPI_ANY_SOURCE, MPI_ANY_TAG, comms[index], MPI_STATUS_IGNORE);
        require(received == index, "communicator %d received the message of communicator %d", index, received);
    }
    MPI_Waitall(COUNT, requests, MPI_STATUSES_IGNORE);
    for (int index = 0; index < COUNT; index++)
        MPI_Comm_free(&comms[index]);
}

/* Rank 0 faces all other ranks, so that the groups differ in size. */
static void check_intercommunicator(void)
{
    MPI_Comm local, bridge, copy, merged;
    MPI_Comm_split(WORLD, rank > 0, rank, &local);
    MPI_Intercomm_create(local, 0, WORLD, rank == 0, 9, &bridge);
    MPI_Comm_dup(bridge, &copy);
    FOR_EACH(size_t, size, protocol_sizes)
        for (int other = 1; other < ranks; other++)
            for (int tag = 0; tag < 2 && (rank == 0 || rank == other); tag++)
                exchange_on(tag ? copy : bridge, rank ? 0 : other - 1, rank ? 0 : other, size, 2 * other + tag);
    int one = 1, remote_size;
    MPI_Allreduce(&one, &remote_size, 1, MPI_INT, MPI_SUM, bridge);
    require(remote_size == (rank ? 1 : ranks - 1), "MPI_Allreduce counted %d remote ranks", remote_size);
    MPI_Intercomm_merge(bridge, rank > 0, &merged);
    exchange_on(merged, peer, peer, 300000, 1);
    MPI_Comm_free(&merged);
    MPI_Comm_free(&copy);
    MPI_Comm_free(&bridge);
    MPI_Comm_free(&local);
}

#if OMPI_MAJOR_VERSION >= 5
/* Each rank holds another number of communicators, so the local index of a new one differs between ranks. */
static void check_sessions(void)
{
    MPI_Session session;
    MPI_Group group;
    MPI_Comm *padding = allocate(2 * rank * sizeof *padding);
    MPI_Session_init(MPI_INFO_NULL, MPI_ERRORS_ARE_FATAL, &session);
    MPI_Group_from_session_pset(session, "mpi://WORLD", &group);
    for (int index = 0; index < 2 * rank; index++)
        MPI_Comm_dup(MPI_COMM_SELF, &padding[index]);
    /* Each protocol in turn carries a communicator's first message. */
    for (size_t round = 0; round < LENGTH(protocol_sizes); round++) {
        MPI_Comm comms[3];
        MPI_Comm_create_from_group(group, "first", MPI_INFO_NULL, MPI_ERRORS_ARE_FATAL, &comms[0]);
        MPI_Comm_create_from_group(group, "second", MPI_INFO_NULL, MPI_ERRORS_ARE_FATAL, &comms[1]);
        MPI_Comm_dup(comms[0], &comms[2]);
        for (size_t tag = 0; tag < 4 * LENGTH(comms); tag++)
            exchange_on(comms[tag % LENGTH(comms)], peer, peer, protocol_sizes[(round + tag / LENGTH(comms)) % LENGTH(protocol_sizes)], tag);
        for (size_t index = 0; index < LENGTH(comms); index++) {
            MPI_Barrier(comms[index]);
            require_no_message(comms[index]);
            MPI_Comm_free(&comms[index]);
        }
    }
    for (int index = 0; index < 2 * rank; index++)
        MPI_Comm_free(&padding[index]);
    free(padding);
    MPI_Group_free(&group);
    MPI_Session_finalize(&session);
}
#endif
