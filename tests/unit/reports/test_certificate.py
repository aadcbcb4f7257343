import numpy as np
from bs4 import BeautifulSoup

import nflkit
from nflkit.certification.certificate import ErrorCounts
from nflkit.reports.certificate import MAX_LISTED_CONFUSIONS, create_class_table, write_certificate_report


def certify_predictions(predictions, targets):
    return nflkit.certify_model(lambda batch: batch, (predictions, targets))


def render_page(certificate, directory):
    path = write_certificate_report(certificate, directory / "report.html")
    return BeautifulSoup(path.read_text(encoding="utf-8"), "html.parser")


def read_confusion_rows(page):
    table = page.find("h2", string="Confusion matrix").find_next("tbody")
    return [list(row.stripped_strings) for row in table.find_all("tr")]


def test_confusion_matrix_has_true_classes_as_rows(tmp_path):
    page = render_page(certify_predictions(["a", "b", "b", None], ["a", "a", "a", "b"]), tmp_path)
    assert read_confusion_rows(page) == [["a", "1", "2", "0"], ["b", "0", "0", "1"]]


def test_many_classes_show_only_the_most_frequent_errors(tmp_path):
    targets = np.arange(2000)
    page = render_page(certify_predictions(np.roll(targets, 1), targets), tmp_path)
    assert len(read_confusion_rows(page)) == MAX_LISTED_CONFUSIONS


def test_class_labels_are_escaped(tmp_path):
    labels = ["<b>bold</b>", "plain"]
    page = render_page(certify_predictions(labels, labels), tmp_path)
    assert page.b is None
    assert labels[0] in page.text


def test_printed_class_bounds_are_rounded_conservatively():
    certificate = certify_predictions([0, 1] * 50, [0, 1] * 50)
    *_, miss_rate, precision = create_class_table(certificate).rows[0]
    assert float(miss_rate.rstrip("%")) >= 100 * certificate.classes[0].miss_rate
    assert float(precision.rstrip("%")) <= 100 * certificate.classes[0].precision


def test_a_compression_certificate_shows_its_claim_and_assumptions(tmp_path):
    counts = ErrorCounts(
        example_count=1000,
        error_count=0,
        near_tie_count=0,
        class_count=2,
        log_loss=None,
        largest_class_size=500,
    )
    certificate = nflkit.Certificate.issue(nflkit.BoundConfig("untrained"), 1000, {"weights": 68}, counts)
    text = render_page(certificate, tmp_path).text
    assert all(sentence in text for sentence in [certificate.statement, *certificate.assumptions])
