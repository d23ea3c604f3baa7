from tests.support.examples import assert_learnt_the_same, fit_digits


def _fit(devices, folder):
    return fit_digits(folder, "xla"), fit_digits(folder, "single")


def test_the_overlay_has_the_losses_of_one_device(xla, tmp_path):
    ((seen, reference),) = xla(_fit, tmp_path, devices=(2,))
    assert (seen["strategy"], seen["precision"]) == ("stoke_xla", "32-true")
    assert_learnt_the_same(seen, reference)
