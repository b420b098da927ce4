"""The shared mip-NeRF parts, against sampling, quadrature and closed forms."""

import math
from contextlib import nullcontext

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from toolkit.experiments.mipnerf_dyn.model import DynamicMipNerf, ModelShape
from toolkit.experiments.mipnerf_dyn.warp import Warp, WarpShape
from toolkit.experiments.nerf import encodings, pictures
from toolkit.experiments.nerf.cameras import Camera, Rays, focal_length, orbit_pose, turn_about_z
from toolkit.experiments.nerf.cones import Gaussians, even_edges, frustum_gaussians, resample_edges
from toolkit.experiments.nerf.field import Field, FieldShape, Radiance
from toolkit.experiments.nerf.prefix_sums import sums_before
from toolkit.experiments.nerf.renderer import Rendering, composite, photometric_loss, render
from toolkit.experiments.nerf.schedule import rate_factor

CAMERA = Camera.pinhole(width=6, height=4, focal=5.0, near=2.0, far=6.0)
POSE = orbit_pose(azimuth=0.7, elevation=0.4, distance=4.0)
WARP = WarpShape(depth=2, width=8, position_octaves=2, time_octaves=2)
EVERY_PART = ModelShape(8, 4, FieldShape(depth=6, width=8, view_dependent=True), WARP, warp=True)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def doubles(values):
    return torch.tensor(values, dtype=torch.float64)


def one_ray(direction=(0.3, -0.5, -1.0), radius=0.2, copies=1):
    parts = ([1.0, 2.0, 3.0], direction, [radius], [2.0], [6.0])
    return Rays(*(doubles([part]).expand(copies, -1) for part in parts))


def test_points_on_a_ray_project_to_its_pixel_centre_at_their_depth():
    rays = CAMERA.image_rays(POSE)
    world = torch.cat([rays.origins + 3.5 * rays.directions, torch.ones_like(rays.near)], dim=-1)
    x, y, z, _ = torch.linalg.solve(POSE, world.T)
    rows, columns = torch.meshgrid(torch.arange(4.0), torch.arange(6.0), indexing="ij")
    torch.testing.assert_close(-z, torch.full_like(z, 3.5))
    torch.testing.assert_close(3 + 5 * x / -z, columns.flatten().double() + 0.5)
    torch.testing.assert_close(2 - 5 * y / -z, rows.flatten().double() + 0.5)


def test_a_cone_is_as_wide_as_its_pixel():
    disc_variance = CAMERA.image_rays(POSE).radii[0].item() ** 2 / 4
    assert disc_variance == pytest.approx((1 / 5.0) ** 2 / 12)
    assert focal_length(100, math.pi / 2) == pytest.approx(50)


def test_an_orbit_camera_is_upright_and_faces_the_origin():
    torch.testing.assert_close(torch.linalg.solve(POSE, doubles([0, 0, 0, 1])), doubles([0, 0, -4, 1]))
    assert POSE[2, 0] == 0 and POSE[2, 1] > 0
    assert torch.linalg.det(POSE).item() == pytest.approx(1)
    torch.testing.assert_close(turn_about_z(POSE, 0.5), orbit_pose(1.2, 0.4, 4.0))


@pytest.mark.parametrize(("start", "end"), [(0.0, 1.0), (0.5, 3.0), (4.0, 4.2)])
def test_frustum_gaussians_have_the_moments_of_points_drawn_in_the_frustum(start, end):
    ray, count = one_ray(), 400_000
    uniform = torch.rand(3, count, 1, dtype=torch.float64)
    depth = (start**3 + uniform[0] * (end**3 - start**3)) ** (1 / 3)
    offset, angle = ray.radii * depth * uniform[1].sqrt(), math.tau * uniform[2]
    _, side, other_side = torch.linalg.svd(ray.directions).Vh
    points = ray.origins + depth * ray.directions + offset * (angle.cos() * side + angle.sin() * other_side)

    gaussians = frustum_gaussians(ray, doubles([[start, end]]))
    torch.testing.assert_close(gaussians.means[0, 0], points.mean(dim=0), atol=4e-3, rtol=0)
    torch.testing.assert_close(gaussians.variances[0, 0], points.var(dim=0), atol=0, rtol=0.01)


def test_thin_and_empty_frustums_survive_float32():
    ray, edges = one_ray(radius=1e-4), torch.tensor([[0.0, 0.0, 5.0, 5.0001]])
    single, double = frustum_gaussians(ray.cast(torch.float32), edges), frustum_gaussians(ray, edges.double())
    torch.testing.assert_close(single.variances.double(), double.variances, atol=0, rtol=1e-4)


def test_the_integrated_encoding_is_the_mean_of_the_plain_one():
    means, variances = doubles([0.3, -1.2, 2.0]), doubles([0.001, 0.05, 0.6])
    points = means + variances.sqrt() * torch.randn(200_000, 3, dtype=torch.float64)
    expected = encodings.positional(points, 5).mean(dim=0)[3:]
    torch.testing.assert_close(encodings.integrated(Gaussians(means, variances), 5), expected, atol=0.01, rtol=0)


def test_the_plain_encoding_doubles_its_frequency():
    expected = [0.3, *(wave(0.3 * scale) for wave in (math.sin, math.cos) for scale in (1, 2, 4))]
    torch.testing.assert_close(encodings.positional(doubles([0.3]), 3), doubles(expected))


def test_jittered_edges_fill_the_space_between_their_midpoints():
    assert even_edges(one_ray(), 4, jitter=False).tolist() == [[2, 3, 4, 5, 6]]
    edges = even_edges(one_ray(copies=5000), 4, jitter=True)
    torch.testing.assert_close(edges.amin(dim=0), doubles([2, 2.5, 3.5, 4.5, 5.5]), atol=0.005, rtol=0)
    torch.testing.assert_close(edges.amax(dim=0), doubles([2.5, 3.5, 4.5, 5.5, 6]), atol=0.005, rtol=0)


def test_resampled_edges_follow_the_blurred_weights():
    edges, weights = doubles([2, 2.5, 4, 5, 6]), doubles([0, 0.8, 0.2, 0])
    drawn = resample_edges(edges.expand(20_000, -1), weights.expand(20_000, -1), jitter=True)
    blurred = doubles([0.4, 0.8, 0.5, 0.1]) + 0.01
    halves = doubles([2, 2.25, 2.5, 3.25, 4, 4.5, 5, 5.5, 6])
    shares = torch.histogram(drawn.flatten(), halves).hist / drawn.numel()
    torch.testing.assert_close(shares, (blurred / blurred.sum() / 2).repeat_interleave(2), atol=0.003, rtol=0)
    assert (drawn.diff() >= 0).all()


def test_resampling_empty_space_changes_nothing_and_carries_no_gradient():
    edges = even_edges(one_ray(), 8, jitter=False)
    resampled = resample_edges(edges, torch.zeros(1, 8, dtype=torch.float64, requires_grad=True), jitter=False)
    torch.testing.assert_close(resampled, edges)
    assert not resampled.requires_grad


def test_compositing_equals_painting_from_back_to_front():
    ray, background = one_ray(), doubles([0.2, 0.4, 0.9])
    edges = even_edges(ray, 7, jitter=True)
    radiance = Radiance(torch.rand(1, 7).double(), torch.rand(1, 7, 3).double())
    painted = background
    for index in reversed(range(7)):
        length = (edges[0, index + 1] - edges[0, index]) * math.hypot(0.3, 0.5, 1.0)
        clear = math.exp(-radiance.densities[0, index] * length)
        painted = clear * painted + (1 - clear) * radiance.colours[0, index]
    torch.testing.assert_close(composite(radiance, ray, edges, background)[0][0], painted)


def test_the_fine_pass_is_closer_to_the_integral_through_a_thin_cloud():
    def cloud(gaussians):
        depth = 3 - gaussians.means[..., 2]
        return Radiance(5 * torch.exp(-0.5 * ((depth - 4.1) / 0.08) ** 2), torch.zeros_like(gaussians.means))

    rendering = render(cloud, one_ray(direction=(0, 0, -1)), doubles([1, 1, 1]), 16, jitter=False)
    transmitted = math.exp(-5 * 0.08 * math.sqrt(math.tau))
    coarse_error, fine_error = (abs(colour[0, 0].item() - transmitted) for colour in rendering)
    assert fine_error < 0.01 < coarse_error


def test_loss_and_psnr():
    truth = torch.zeros(5, 3)
    assert photometric_loss(Rendering(coarse=truth + 0.5, fine=truth + 0.1), truth)["loss"] == pytest.approx(0.035)
    assert pictures.psnr(truth + 0.1, truth) == pytest.approx(20)
    assert pictures.psnr(truth, truth) == pytest.approx(100)


@pytest.mark.parametrize(("step", "factor"), [(0, 0.01), (100, 0.505 * 0.01**0.1), (500, 0.1), (1000, 0.01)])
def test_the_rate_warms_up_then_decays(step, factor):
    assert rate_factor(step, steps=1000, warmup_steps=300, final_factor=0.01) == pytest.approx(factor)


@pytest.mark.parametrize(("step", "factor"), [(100, 1), (300, 1), (650, 0.55), (1000, 0.1)])
def test_a_linear_decay_holds_the_rate_first(step, factor):
    assert rate_factor(step, steps=1000, warmup_steps=10, final_factor=0.1, decay="linear") == pytest.approx(factor)


def test_the_papers_field_has_its_published_size():
    field = Field(encodings.integrated_width(16), FieldShape(8, 256, view_dependent=True))
    trunk = 97 * 256 + 6 * 257 * 256 + (257 + 96) * 256
    heads = 257 + 257 * 256 + (257 + 27) * 128 + 129 * 3
    assert sum(parameter.numel() for parameter in field.parameters()) == trunk + heads == 612_740


def test_a_new_warp_moves_nothing():
    points = torch.randn(4, 5, 3)
    assert torch.equal(Warp(WARP)(points, torch.rand(4, 1)), points)


def render_camera(model, *, jitter):
    rays = CAMERA.image_rays(POSE).cast(torch.float32)
    return model(rays, torch.full_like(rays.near, 0.3), rays.origins.new_ones(3), jitter=jitter)


def test_rendering_without_jitter_draws_no_random_numbers():
    model = DynamicMipNerf(EVERY_PART)
    before = torch.get_rng_state()
    render_camera(model, jitter=False)
    assert torch.equal(torch.get_rng_state(), before)


def test_autocast_lowers_only_the_networks():
    model, values = DynamicMipNerf(EVERY_PART), torch.rand(3, 64)
    full = render_camera(model, jitter=False).fine
    with torch.autocast("cpu", torch.bfloat16):
        mixed, sums = render_camera(model, jitter=False).fine, sums_before(values)
    torch.testing.assert_close(mixed, full, atol=0.02, rtol=0)
    torch.testing.assert_close(sums, values.cumsum(dim=-1) - values)


def test_a_step_stays_on_its_device_and_avoids_kernels_that_vary_on_cuda(monkeypatch):
    # The meta device stands in for a GPU; it has no autocast to switch off.
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())
    called, devices = set(), set()

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            called.add(func.overloadpacket.__name__.rstrip("_"))
            devices.update(arg.device.type for arg in args if isinstance(arg, torch.Tensor) and arg.ndim)
            return func(*args, **(kwargs or {}))

    model = DynamicMipNerf(EVERY_PART).to("meta")
    rays = Rays(*(part.to("meta", torch.float32) for part in CAMERA.image_rays(POSE)))
    with Recorder():
        rendering = model(rays, rays.near, rays.origins, jitter=True)
        photometric_loss(rendering, rays.origins)["loss"].backward()
    assert devices == {"meta"}
    assert "searchsorted" in called
    assert not called & {"cumsum", "cumprod", "scatter", "scatter_add", "index_add", "index_put", "index_copy"}
