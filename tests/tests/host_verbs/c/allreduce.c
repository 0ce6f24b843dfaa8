/* Times all-reduces of 8 bytes and of 4 MiB. The argument is the seconds to spend on each, by default 1. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

#define MOST (1 << 20)

static int mine[MOST], sum[MOST];

/* Gives the mean of as many rounds as rank 0 finds time for. */
static double seconds_each(int count, double length)
{
	int rounds = 0, goes_on = 1, group = count < MOST ? 100 : 1;
	double start = MPI_Wtime();

	for (; goes_on; rounds += group) {
		for (int i = 0; i < group; i++)
			MPI_Allreduce(mine, sum, count, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
		goes_on = MPI_Wtime() - start < length;
		MPI_Bcast(&goes_on, 1, MPI_INT, 0, MPI_COMM_WORLD);
	}
	return (MPI_Wtime() - start) / rounds;
}

int main(int argc, char **argv)
{
	int rank, ranks, wrong = 0, counts[] = { 2, MOST };
	double length = argc > 1 ? atof(argv[1]) : 1;

	MPI_Init(&argc, &argv);
	MPI_Comm_rank(MPI_COMM_WORLD, &rank);
	MPI_Comm_size(MPI_COMM_WORLD, &ranks);
	for (int i = 0; i < MOST; i++)
		mine[i] = i + rank;
	for (int size = 0; size < 2; size++) {
		/* The first rounds connect the ranks and register their buffers. */
		seconds_each(counts[size], length / 4);
		double each = seconds_each(counts[size], length);

		for (int i = 0; i < counts[size]; i++)
			wrong += sum[i] != ranks * i + ranks * (ranks - 1) / 2;
		if (rank == 0)
			printf("%zu bytes: %.1f us\n", counts[size] * sizeof(int), each * 1e6);
	}
	printf("rank %d of %d: %d wrong\n", rank, ranks, wrong);
	MPI_Finalize();
	return wrong != 0;
}
