"""The recipe, seed and model of a run: those that were requested, or else the output's own."""

from dataclasses import dataclass, replace
from typing import Any

from impute_dask.errors import InputError
from impute_dask.incremental.request import Command, Request
from impute_dask.io.location import locate
from impute_dask.io.manifest import SHORT_MODEL_ID, Manifest
from impute_dask.io.output import Output
from impute_dask.pipeline.job import Job, MethodSpec, Reprocess
from impute_dask.pipeline.model import SavedModel
from impute_dask.recipe import Recipe
from impute_dask.recipe.document import ValidationErrors

_KINDS = {"run": "the output of a run", "model": "a saved model", "imputations": "imputations"}
_INPUT_KIND_CHECKS = ("replaced", "deleted")


@dataclass(frozen=True)
class Settings:
    request: Request
    seed: int
    errors: ValidationErrors
    model: SavedModel | None
    """None if one is to be fitted."""

    @property
    def recipe(self) -> Recipe:
        return self.request.recipe


def resolve(job: Job, output: Output, command: Command, kind: str = "run") -> Settings:
    """`output` must have been read. `kind` is that of the manifest that is to be written."""
    previous: Manifest | None = output.previous
    if previous and previous["kind"] != kind:
        output.refuse_replacing()
    last = previous if previous and previous["kind"] == "run" == kind else None
    extends, reprocess = last is not None and command != "run", job.reprocess or Reprocess()
    if job.reprocess and last is None and job.method_spec.is_unspecified and not reprocess.refit:
        raise InputError(
            f"{output.folder} holds no output to reprocess. Check the path, or give a method, a "
            "recipe or a model to start one there."
        )

    given = _given_model(job.method_spec, output, last)
    if last and extends and job.method_spec.is_unspecified:
        recipe, errors = Recipe.model_validate(last["recipe"]), ValidationErrors()
        seed = last["seed"]
    else:
        recipe, errors = (
            (given.model.recipe, ValidationErrors()) if given else job.method_spec.parse_recipe()
        )
        seed = given.model.seed if given else job.method_spec.seed or 0
        if last and (extends or last["incremental"]):
            recipe, seed = _inherit_settings(job.method_spec, recipe, seed, last, extends)
    request = Request(
        command,
        recipe,
        fits=given is None and (not extends or job.overwrite or reprocess.refit),
        has_model=given is not None,
        overwrite=job.overwrite,
        accept=frozenset(partition.strip().strip("/") for partition in job.accept),
        start=reprocess.start,
        end=reprocess.end,
        fit_from=reprocess.fit_from,
    )
    if command == "incremental" and request.fits:
        _refuse_first_run_only_steps(recipe, errors)
    settings = Settings(request, seed, errors, given)
    is_renewed = job.overwrite or (extends and job.reprocess and (reprocess.refit or given))
    if previous and not is_renewed and not errors.found:
        _refuse_other_recipe(settings, output, kind)
    if extends and given is None and not request.fits:
        errors.raise_any()
        return replace(settings, model=current_model(output))
    return settings


def current_model(output: Output) -> SavedModel:
    if lost := sorted(path for path in output.lost_files() if path.startswith("model/")):
        raise InputError(
            f"{output.folder / lost[0]} is missing or cut short. Put it back from a backup, or fit "
            "a new model with `reprocess --refit`."
        )
    return SavedModel.load(output.folder / "model")


def fill_settings(recipe: dict[str, Any]) -> dict[str, Any]:
    """The part of a recipe's document that decides the fills."""
    rules = {
        name: {setting: value for setting, value in rule.items() if setting != "aliases"}
        for name, rule in recipe.get("columns", {}).items()
    }
    columns = {name: rule for name, rule in rules.items() if rule}
    return recipe | {"checks": None, "columns": columns}


def _given_model(spec: MethodSpec, output: Output, last: Manifest | None) -> SavedModel | None:
    """The model that the user named, by its folder or by the id of one that the output keeps."""
    if spec.model is None:
        return None
    for model in last["models"] if last else ():
        if spec.model in (model, model[:SHORT_MODEL_ID]):
            if model == output.previous["model"]:
                return current_model(output)
            return SavedModel.load(output.folder / f"models/{model}")
    return SavedModel.load(locate(spec.model))


def _inherit_settings(
    spec: MethodSpec, recipe: Recipe, seed: int, last: Manifest, extends: bool
) -> tuple[Recipe, int]:
    """Settings that the user omits stay as they were, above all the kind of input."""
    stored = Recipe.model_validate(last["recipe"])
    if spec.recipe is None:
        return _with_aliases(recipe, stored).model_copy(update={"checks": stored.checks}), seed
    checks = recipe.checks
    if checks.model_fields_set.isdisjoint(_INPUT_KIND_CHECKS):
        inherited = {name: getattr(stored.checks, name) for name in _INPUT_KIND_CHECKS}
        checks = checks.model_copy(update=inherited)
    is_amendment = recipe.model_fields_set <= {"checks", "columns"} and all(
        rule.model_fields_set == {"aliases"} for rule in recipe.columns.values()
    )
    is_recipe_only = replace(spec, recipe=None).is_unspecified
    if extends and is_amendment and recipe.model_fields_set and is_recipe_only:
        changed = {n: getattr(checks, n) for n in (*checks.model_fields_set, *_INPUT_KIND_CHECKS)}
        stored = stored.model_copy(update={"checks": stored.checks.model_copy(update=changed)})
        return _with_aliases(stored, recipe), last["seed"]
    return recipe.model_copy(update={"checks": checks}), seed


def _with_aliases(recipe: Recipe, other: Recipe) -> Recipe:
    rules = {
        name: recipe.rule(name).model_copy(
            update={"aliases": list(dict.fromkeys([*recipe.rule(name).aliases, *rule.aliases]))}
        )
        for name, rule in other.columns.items()
        if rule.aliases
    }
    return recipe.model_copy(update={"columns": recipe.columns | rules})


def _refuse_first_run_only_steps(recipe: Recipe, errors: ValidationErrors) -> None:
    for number, step in enumerate(recipe.steps):
        if not step.applies_to_new_data():
            remedy = (
                "Remove the step"
                if step is recipe.rebalancing_step()
                else "Add `on_new_data: true`"
            )
            message = f"{step.name} would change the rows of the first night only. {remedy}."
            errors.add(("steps", number), message)


def _refuse_other_recipe(settings: Settings, output: Output, kind: str) -> None:
    previous, command = output.previous, settings.request.command
    asked = fill_settings(settings.recipe.document()), settings.seed
    if previous["kind"] != kind:
        other = _KINDS[previous["kind"]]
    elif (fill_settings(previous["recipe"]), previous["seed"]) != asked:
        methods = ", ".join(step["method"] for step in previous["recipe"]["steps"])
        other = f"the result of another recipe or seed ({methods}; seed {previous['seed']})"
    elif settings.model and previous["model"] != settings.model.id:
        other = "the result of another model"
    else:
        return
    option = "--refit" if command == "reprocess" else "--overwrite"
    remedy = f"Add {option} to replace it, or choose another folder."
    if previous.get("incremental"):
        options = f"--incremental and {option}" if command == "run" else option
        remedy = f"Add {options} to fill all its rows anew, which keeps every one of them."
        if command == "run":
            remedy += " It was built with --incremental: add that to go on with it."
    raise InputError(f"{output.folder} holds {other}. {remedy}")
