"""Independent verification of a stored certificate.

A hold-out certificate is passed to `verify_holdout`. A compression certificate is stored as a bundle with its
prior (the module before training) and its message (the encoded trained weights). The classifier is decoded
from those two, its errors are counted again, and the other files of the run are compared with it.
"""

import logging
from copy import copy
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningDataModule
from torch import nn
from torch.utils.data import DataLoader, Dataset

from nflkit.callbacks.steps.transfer import create_standalone_transfer
from nflkit.certification.certificate import Certificate
from nflkit.certification.evaluation import Predict, call_module, get_device
from nflkit.certification.evaluation_set import EvaluationSet, get_certification_loaders
from nflkit.certification.holdout.certificate import HoldoutCertificate
from nflkit.certification.holdout.storage import is_holdout_certificate
from nflkit.certification.loss_records import resolve_loss, restore_loss
from nflkit.certification.losses import LossSpec
from nflkit.certification.module_snapshot import DEPENDS_ON_ORIGINAL_MESSAGE, copy_module, depends_on_original
from nflkit.certification.serialization import CERTIFICATE_FILE, CertificateBundle, check_no_refusal
from nflkit.certification.unverified_results import require_separate_test
from nflkit.certification.verification import verify_bundle
from nflkit.exceptions import CertificationError, SettingError
from nflkit.models.serialization import ModelCard
from nflkit.runs.holdout.verification import verify_holdout
from nflkit.runs.reconstruction import build_certified_data, build_named_classifier, check_input_format
from nflkit.runs.stored_files import check_certificate_pages, check_stored_files
from nflkit.utils.results import find_selected_run

log = logging.getLogger(__name__)

TestData = str | Path | Dataset | DataLoader
Data = TestData | LightningDataModule


def verify(
    folder: str | Path,
    data: Data,
    module: nn.Module | None = None,
    test_data: TestData | None = None,
    predict: Predict = call_module,
    loss: LossSpec | None = None,
    groups: Any = None,
    periods: Any = None,
) -> Certificate | HoldoutCertificate:
    """Rebuild the classifier from its stored files, and recompute its certificate on `data`.

    The model file, the class names and the input format that `load` and `predict` use are checked too, as is
    `certificate.html`. The notes in `result.json` are not.
    Nothing in `folder` is unpickled, and no code that its files name is executed.

    Args:
        folder: The directory that holds `certificate.json`, or that of a sweep with a selected trial.
        data: The examples on which the certificate was computed: the path that the run was given, a
            `Dataset`, a `DataLoader` or a `LightningDataModule`.
        module: The architecture, required unless it is a `Classifier` on a named network. Its weights are not
            used. For a certificate that `certify_model` issued, it is the trained model.
        test_data: The test examples with which to verify the test error, if `data` does not include them. It
            can be a path only if `data` is one.
        predict: The prediction function that was passed to `PACBayesBound`.
        loss: The loss that was passed to `PACBayesBound`, required unless it is one of nflkit's.
        groups: The groups that were passed when certifying. Those of a table are read from it.
        periods: The periods that were passed to `certify_model`.

    Returns:
        The recomputed certificate. Without test data, its `test_error` and `test_bound` are None.

    Raises:
        InputError: If the files, the data or any recomputed value disagree with the stored certificate, if
            the test data contradicts the bound, or if the classifier cannot be rebuilt.

    Examples:
        >>> import torch, nflkit
        >>> inputs = torch.randn(200, 4, generator=torch.manual_seed(0))
        >>> data = torch.utils.data.TensorDataset(inputs, (inputs[:, 0] > 0).long())
        >>> model = torch.nn.Linear(4, 2)
        >>> search = nflkit.SparseHeadSearch(model, rounds=2)
        >>> certifier = nflkit.Certifier(model, search.prior, nflkit.BoundConfig("untrained"))
        >>> certifier.check_leaks(data)
        >>> certificate = certifier.issue_certificate(search.find_message(certifier))
        >>> certifier.save_certificate("certificate")
        >>> nflkit.verify("certificate", data, torch.nn.Linear(4, 2)) == certificate
        True
    """
    directory = Path(folder).expanduser()
    check_no_refusal(directory)
    if is_holdout_certificate(directory):
        holdout_certificate = verify_holdout(directory, data, module, test_data, loss, groups, periods)
        check_certificate_pages(directory)
        return holdout_certificate
    bundle = _read_bundle(directory)
    claimed = bundle.certificate
    bounded_loss = restore_loss(claimed.loss) if loss is None else resolve_loss(loss, claimed.terms)
    classifier = build_named_classifier(bundle.prior) if module is None else copy_module(module)
    counted_set, test_set = _create_evaluation_sets(bundle, classifier, data, test_data)
    if module is not None:
        first_batch = next(counted_set.iterate_target_batches(get_device(classifier)))
        if depends_on_original(classifier, module, predict, first_batch):
            raise CertificationError(DEPENDS_ON_ORIGINAL_MESSAGE)
    certificate = verify_bundle(
        bundle,
        classifier,
        predict=predict,
        data=counted_set,
        test_data=test_set,
        loss=bounded_loss,
        groups=groups,
    )
    check_stored_files(directory, bundle, classifier)
    check_certificate_pages(directory)
    if test_set is None and "test" in claimed.sha256:
        if isinstance(data, str | Path):  # other data can be a part of what was certified
            require_separate_test(ModelCard.from_dict(bundle.prior.card).has_separate_test)
        log.warning(
            "Not verified: the stored test_error and test_bound. Pass the test data with --test or test_data."
        )
    return certificate


def _read_bundle(directory: Path) -> CertificateBundle:
    has_certificate = (directory / CERTIFICATE_FILE).is_file()
    return CertificateBundle.read(directory if has_certificate else find_selected_run(directory))


def _create_evaluation_sets(
    bundle: CertificateBundle, classifier: nn.Module, data: Data, test_data: TestData | None
) -> tuple[EvaluationSet, EvaluationSet | None]:
    """Return the counted examples, and the test examples if they are given or are part of `data`."""
    includes_test = "test" in bundle.certificate.sha256
    test_path = None
    if isinstance(test_data, str | Path):
        if not isinstance(data, str | Path):
            raise SettingError(
                "test_data", f"can be a path only if data is one, got data of type {type(data).__name__}."
            )
        test_path = test_data
        test_data = None
    if isinstance(data, str | Path):
        card = ModelCard.from_dict(bundle.prior.card)
        data = build_certified_data(card, data, test_path)
        includes_test = test_path is not None or (includes_test and not card.has_separate_test)
    hook_owners: list[Any] = [classifier]
    if isinstance(data, LightningDataModule):
        datamodule = _prepare_datamodule(data)
        check_input_format(bundle.prior, datamodule)
        hook_owners.insert(0, datamodule)
        loaders = get_certification_loaders(datamodule)
        data, test_loader = loaders or (datamodule.train_dataloader(), None)
        if test_data is None and includes_test:
            test_data = test_loader
    prepare = create_standalone_transfer(hook_owners, get_device(classifier))
    test_set = None if test_data is None else EvaluationSet.from_data(test_data, prepare=prepare)
    return EvaluationSet.from_data(data, prepare=prepare), test_set


def _prepare_datamodule(original: LightningDataModule) -> Any:
    """Return a copy that is set up and has no Trainer."""
    datamodule: Any = copy(original)
    datamodule.trainer = None
    datamodule.prepare_data()
    datamodule.setup("fit")
    return datamodule
