import numpy as np
from sklearn.neighbors import KNeighborsClassifier

from nflkit.model_selection import learners


def test_nearest_neighbors_match_scikit_learn_without_ties():
    instances = np.array([0, 1023, 31])
    labels = np.array([True, False, False])
    reference = KNeighborsClassifier(1, metric="hamming").fit(learners.INSTANCE_FEATURES[instances], labels)
    distances = reference.kneighbors(learners.INSTANCE_FEATURES, 2)[0]
    untied = distances[:, 0] < distances[:, 1]
    actual = learners.fit_nearest_neighbours(instances, labels)[0]
    expected = reference.predict(learners.INSTANCE_FEATURES)
    assert (actual == expected)[untied].all()
