from threadpoolctl import threadpool_info, threadpool_limits

from liquid_stream.numerics.parallel import limit_blas_threads


def get_numpy_thread_counts():
    return {pool["num_threads"] for pool in threadpool_info() if "numpy" in pool["filepath"]}


def test_overlapping_limits_hold_until_the_last_one_ends():
    first_limit = limit_blas_threads()
    with threadpool_limits(2, "blas"):
        first_limit.__enter__()
        with limit_blas_threads():
            first_limit.__exit__(None, None, None)
            assert get_numpy_thread_counts() == {1}
        assert get_numpy_thread_counts() == {2}
