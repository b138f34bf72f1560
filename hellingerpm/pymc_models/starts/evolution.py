"""A derivative-free evolutionary search for the order of magnitude of each parameter."""

from collections.abc import Callable

import numpy as np

from hellingerpm.numerics.compilation import Array
from hellingerpm.pymc_models.fitting.problem import ModelProblem

_OFFSPRING_COUNT, _GENERATION_COUNT = 8, 20
_DATA_SCALED_POINT_COUNT = 200


def evolve_population(
    problem: ModelProblem,
    compute_fitness: Callable[[Array], Array],
    candidates: Array,
    population_size: int,
    rng: np.random.Generator,
) -> tuple[Array, Array]:
    """Run independent (1 + λ) evolution strategies from the fittest `candidates`.

    Returns the population, fittest first. Since it tends to converge to one plateau, the fitter
    three quarters of the candidates are returned too, shuffled.
    """
    max_entries = max(variable.data.size for variable in problem.observed)

    def evaluate_points(points: Array) -> Array:
        chunk_count = min(1 + len(points) * max_entries // 2_000_000, len(points))
        values = np.concatenate(list(map(compute_fitness, np.array_split(points, chunk_count))))
        return np.where(np.isfinite(values), values, -np.inf)

    fitness = evaluate_points(candidates)
    reserve = rng.permutation(candidates[fitness > np.quantile(fitness, 0.25, method="lower")])
    order = np.argsort(-fitness)[:population_size]
    population, fitness = candidates[order], fitness[order]
    for _ in range(_GENERATION_COUNT):
        offspring = _mutate_points(problem, population, candidates, rng)
        values = evaluate_points(offspring.reshape(-1, population.shape[1]))
        values = values.reshape(offspring.shape[:2])
        is_improved = values.max(axis=1) > fitness
        best = offspring[np.arange(len(population)), values.argmax(axis=1)]
        population[is_improved] = best[is_improved]
        fitness = np.maximum(fitness, values.max(axis=1))
    if not np.isfinite(fitness).any():
        names = ", ".join(repr(variable.name) for variable in problem.observed)
        raise ValueError(
            f"No parameters were found at which the priors and most of {names} have a positive "
            "density. Check for missing predictors, and that the data lie in the distribution's "
            "support."
        )
    return population[np.argsort(-fitness)], reserve


def _mutate_points(
    problem: ModelProblem, population: Array, candidates: Array, rng: np.random.Generator
) -> Array:
    """Replace about 1.5 coordinates or variables by a candidate's, or rescale them at random."""
    parameters = problem.parameters
    size, variable_count = parameters.size, len(parameters.sizes)
    shape, parents = (len(population), _OFFSPRING_COUNT), population[:, None]
    is_mutated = np.where(
        rng.random((*shape, 1)) < 0.5,
        rng.random((*shape, size)) < 1.5 / size,
        np.repeat(
            rng.random((*shape, variable_count)) < 1.5 / variable_count, parameters.sizes, -1
        ),
    )
    noise = rng.normal(size=(*shape, size)) * 10 ** rng.uniform(-2, 0.3, (*shape, 1))
    perturbed = np.where(parameters.links == "identity", parents * np.exp(noise), parents + noise)
    donors = candidates[rng.integers(len(candidates), size=shape)]
    return np.where(is_mutated, np.where(rng.random((*shape, 1)) < 0.6, donors, perturbed), parents)


def draw_data_scaled_points(
    problem: ModelProblem, prior_draws: Array, rng: np.random.Generator
) -> Array:
    """Return points on the scales of y, x, y / x and the like, which a vague prior rarely draws."""
    parameters = problem.parameters
    predictors = [array for variable in problem.observed for array in variable.predictors]
    responses = [variable.data for variable in problem.observed]
    shape = (_DATA_SCALED_POINT_COUNT, len(parameters.sizes))

    def draw_magnitudes(arrays: list[Array]) -> Array:
        """Draw entries of the arrays, or differences between two entries."""
        values = np.ones(shape)
        array_indices = rng.integers(len(arrays), size=shape)
        for index, array in enumerate(arrays):
            first, second = rng.choice(array.ravel(), (2, *shape)).astype(np.float64)
            magnitudes = first - second * (rng.random(shape) < 0.5)
            values = np.where(array_indices == index, magnitudes, values)
        return values

    y, x = draw_magnitudes(responses), draw_magnitudes(predictors or responses)
    sign = rng.choice([-1.0, 1.0], shape)
    choices = [y, y, x, sign / x, sign * y / x, np.log(np.abs(y)), sign, 1 / y**2, 0 * y]
    values = np.choose(rng.integers(len(choices), size=shape), choices)
    values = np.repeat(values, parameters.sizes, axis=1)
    # The entries of a short vector may have different units, so half the points mix them.
    for offset, size in zip(parameters.offsets, parameters.sizes):
        if 1 < size <= 12:
            entries = values[len(values) // 2 :, offset : offset + size]
            entries[:] = rng.permuted(entries, axis=0)
    links = parameters.links
    values = np.where(links == "log", np.log(np.abs(values)), values)
    values = np.where(links == "interval", rng.uniform(-14, 6, values.shape), values)
    is_valid = np.isin(links, ("identity", "log", "interval")) & np.isfinite(values)
    return np.where(is_valid, values, prior_draws[rng.integers(len(prior_draws), size=len(values))])
