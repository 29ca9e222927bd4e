/* Counts the primes below a limit, with the candidates dealt out to the ranks: primes LIMIT */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

static int is_odd_prime(long n)
{
    for (long divisor = 3; divisor * divisor <= n; divisor += 2)
        if (n % divisor == 0)
            return 0;
    return 1;
}

int main(int argc, char **argv)
{
    int rank, ranks;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);

    long limit = argc == 2 ? atol(argv[1]) : 0, own = rank == 0, total;
    if (limit < 3) {
        fprintf(stderr, "usage: primes LIMIT, from 3\n");
        MPI_Abort(MPI_COMM_WORLD, 2);
    }
    for (long n = 3 + 2L * rank; n < limit; n += 2L * ranks)
        own += is_odd_prime(n);
    MPI_Reduce(&own, &total, 1, MPI_LONG, MPI_SUM, 0, MPI_COMM_WORLD);
    if (rank == 0)
        printf("{\"primes\": %ld, \"ranks\": %d}\n", total, ranks);
    MPI_Finalize();
    return 0;
}
