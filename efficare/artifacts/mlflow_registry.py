"""The MLflow model registry: registration of bundles as versions, and promotion of versions to aliases."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from efficare.artifacts import version_tags
from efficare.artifacts.config import PromoteConfig
from efficare.artifacts.tracking import MODEL_NAME, connect_to_mlflow, require_store
from efficare.utils.console import log_info
from efficare.utils.errors import InputError, require
lazy from efficare.artifacts.bundle import Bundle, BundleMetadata, load_bundle_metadata

# A registered-model tag that stores the audit of one set of weights, so that it persists if the version is deleted.
AUDIT_RECORD_TAG = "audit.{fingerprint}"


@dataclass
class RegisteredVersion:
    number: str
    run_id: str
    tags: dict[str, str]
    tracking_uri: str | None

    @property
    def uri(self) -> str:
        return f"models:/{MODEL_NAME}/{self.number}"

    @classmethod
    def from_bundle(cls, bundle: Bundle, tracking_uri: str | None) -> RegisteredVersion | None:
        """Return the bundle's version, or None if it is unregistered or the registry is unavailable.

        A resumed run has one version for each of its models.
        """
        # MLflow is an optional dependency.
        with suppress(InputError, ModuleNotFoundError):
            require(bundle.run_id.isalnum(), "run_id is not alphanumeric, so it is unsafe in a query")
            require_store(MODEL_NAME, tracking_uri)
            with connect_to_mlflow(tracking_uri) as mlflow:
                query = f"name = '{MODEL_NAME}' AND run_id = '{bundle.run_id}'"
                entities = mlflow.MlflowClient().search_model_versions(query, order_by=["version_number DESC"])
            # Versions registered by EffiCare 0.1.0 have no tags, so they match only if the run has a single version.
            for entity in entities:
                if entity.tags.get("fingerprint", len(entities) == 1 and bundle.fingerprint) == bundle.fingerprint:
                    return cls.from_entity(entity, bundle.get_metadata(), tracking_uri)
        return None

    @classmethod
    def from_entity(cls, entity: Any, metadata: BundleMetadata, tracking_uri: str | None) -> RegisteredVersion:
        """Wrap MLflow's version of a bundle and update its tags. A version registered in the MLflow UI has no tags."""
        version = cls(str(entity.version), metadata.training.run_id, dict(entity.tags), tracking_uri)
        tags = {} if "fingerprint" in entity.tags else version_tags.build_initial_tags(metadata)
        tags |= version_tags.merge_audit_tags([entity.tags, load_audit_tags(metadata, tracking_uri)])
        if tags.items() - version.tags.items():
            version.set_tags(tags)
        return version

    def set_tags(self, tags: Mapping[str, str], metrics: Mapping[str, float] | None = None) -> None:
        """Set `tags` on the version, and log `metrics` to its run, where MLflow can sort by them."""
        changed = {**tags, version_tags.VERDICT_TAG: version_tags.get_audit_verdict({**self.tags, **tags})}
        try:
            with connect_to_mlflow(self.tracking_uri) as mlflow:
                self.write_tags(mlflow.MlflowClient(), changed)
                if metrics:
                    mlflow.log_metrics(metrics, run_id=self.run_id)
        except InputError as error:
            # Evaluation must still work with read-only access to the registry.
            log_info(f"Could not record the results with {self.uri}. {error}")
        self.tags |= changed

    def write_tags(self, client: Any, changed: dict[str, str]) -> None:
        for key, value in changed.items() - self.tags.items():
            client.set_model_version_tag(MODEL_NAME, self.number, key, value)
        tags = self.tags | changed
        if version_tags.LEAKS_FOUND_TAG in tags or version_tags.get_promotion_blocker(tags):
            record = json.dumps(version_tags.merge_audit_tags([tags]), ensure_ascii=False)
            record_key = AUDIT_RECORD_TAG.format(fingerprint=tags["fingerprint"])
            client.set_registered_model_tag(MODEL_NAME, record_key, record)
        # Never overwrite a description that the user has edited.
        current = client.get_model_version(MODEL_NAME, self.number).description
        if not current or ("fingerprint" in self.tags and version_tags.is_generated_description(current, self.tags)):
            client.update_model_version(MODEL_NAME, self.number, version_tags.format_description(tags))


def load_audit_tags(metadata: BundleMetadata, tracking_uri: str | None) -> dict[str, str]:
    """Return the audit tags of the bundle's weights, merged from the bundle and from the registry, if any."""
    records = [version_tags.build_finding_tags({}, metadata.training.findings)]
    with suppress(InputError, ModuleNotFoundError):
        require_store(MODEL_NAME, tracking_uri)
        with connect_to_mlflow(tracking_uri) as mlflow:
            client = mlflow.MlflowClient()
            query = f"name = '{MODEL_NAME}' AND tags.fingerprint = '{metadata.fingerprint}'"
            records += [version.tags for version in client.search_model_versions(query)]
            record_key = AUDIT_RECORD_TAG.format(fingerprint=metadata.fingerprint)
            records.append(json.loads(client.get_registered_model(MODEL_NAME).tags.get(record_key, "{}")))
    return version_tags.merge_audit_tags(records)


def register_bundle(bundle_directory: Path, bundle: Bundle, tracking_uri: str | None) -> str:
    """Log a bundle to its run and return the new version number. Previous audits of the same weights are kept."""
    metadata = bundle.get_metadata()
    tags = version_tags.build_initial_tags(metadata) | load_audit_tags(metadata, tracking_uri)
    tags[version_tags.VERDICT_TAG] = version_tags.get_audit_verdict(tags)
    with connect_to_mlflow(tracking_uri) as mlflow:
        from efficare.artifacts import pyfunc  # imports MLflow

        with mlflow.start_run(bundle.run_id):
            model_info = mlflow.models.Model.log(
                None, pyfunc, name="model", bundle_directory=bundle_directory, columns=bundle.columns
            )
        client = mlflow.MlflowClient()
        try:
            client.create_registered_model(MODEL_NAME)
        except mlflow.MlflowException as error:
            if error.error_code != "RESOURCE_ALREADY_EXISTS":
                raise
        description = version_tags.format_description(tags)
        version = client.create_model_version(
            MODEL_NAME, model_info.model_uri, bundle.run_id, tags, description=description, model_id=model_info.model_id
        )
        return str(version.version)


def promote_version(config: PromoteConfig) -> None:
    require_store(MODEL_NAME, config.tracking_uri)
    with connect_to_mlflow(config.tracking_uri) as mlflow:
        client = mlflow.MlflowClient()
        model = client.get_registered_model(MODEL_NAME)
        version = config.version or max(int(latest.version) for latest in model.latest_versions)
        entity = client.get_model_version(MODEL_NAME, str(version))
        metadata = load_bundle_metadata(f"models:/{MODEL_NAME}/{version}", config.tracking_uri)
        tags = RegisteredVersion.from_entity(entity, metadata, config.tracking_uri).tags
        has_look_ahead = tags.get(version_tags.LOOK_AHEAD_TAG) == "failed"
        hint = "correct the model's code" if has_look_ahead else version_tags.LEAK_RESOLUTION_HINT
        blocker = version_tags.get_promotion_blocker(tags)
        require(not blocker, f"version {version} is not promoted, since {blocker}; {hint}")
        client.set_registered_model_alias(MODEL_NAME, config.alias, str(version))
    previous_note = f"; it was version {model.aliases[config.alias]}" if config.alias in model.aliases else ""
    log_info(f"models:/{MODEL_NAME}@{config.alias} is now version {version}{previous_note}")
