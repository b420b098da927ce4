"""Bones, Broyden's method and the encoders, against brute force, closed forms and finite differences."""

import math
from dataclasses import replace
from functools import partial
from typing import get_args

import pytest
import torch
from torch.nn.utils import parameters_to_vector, vector_to_parameters
from torch.utils._python_dispatch import TorchDispatchMode

from toolkit.experiments.mipnerf_pose import broyden, figure
from toolkit.experiments.mipnerf_pose.broyden import SolverLimits
from toolkit.experiments.mipnerf_pose.model import EncoderName, MatteFieldShape, ModelShape, PosedMipNerf, fill_gaps
from toolkit.experiments.mipnerf_pose.narf import Narf
from toolkit.experiments.mipnerf_pose.skeleton import Bones, make_pose
from toolkit.experiments.mipnerf_pose.skinning import Skinning, SkinningShape
from toolkit.experiments.mipnerf_pose.snarf import Snarf, SnarfShape
from toolkit.experiments.nerf.cameras import Camera, Rays, orbit_pose
from toolkit.experiments.nerf.cones import Gaussians
from toolkit.experiments.nerf.field import Radiance

BONES = len(figure.LIMBS)
EXACTLY = SolverLimits(steps=50, tolerance=1e-12)
SNARF = SnarfShape(SkinningShape(2, 8, 2), True, SolverLimits(20, 1e-5), nearest_bones=2, cano_dist=0.3)
SHAPE = ModelShape("implicit_AO", 0.3, 8, 3, MatteFieldShape(2, 16))


@pytest.fixture(autouse=True)
def seeded_in_float64():
    torch.manual_seed(0)
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


def figure_pose(swings=None, placed=None):
    """The figure in a random pose, or the given one, and then moved as a whole by `placed`."""
    rest = figure.bone_matrices(torch.zeros(BONES, 2).double())
    posed = figure.bone_matrices((torch.rand(BONES, 2) - 0.5 if swings is None else swings).double())
    posed = posed if placed is None else placed @ posed
    return make_pose(posed, figure.bone_tails(posed), rest, figure.bone_tails(rest))


def camera_rays(side=8):
    camera = Camera.pinhole(side, side, focal=1.6 * side, near=0, far=math.inf)
    return camera.image_rays(orbit_pose(-1.0, 0.3, 4.0)).cast(torch.get_default_dtype())


def samples_at(points):
    return Gaussians(points, torch.full_like(points, 1e-3))


def test_distances_equal_those_to_the_nearest_of_many_points_on_each_bone():
    bones, points = Bones(torch.randn(4, 3), torch.randn(4, 3)), torch.randn(50, 3)
    bones.tails[0] = bones.heads[0]
    dense = bones.points_along(torch.linspace(0, 1, 2001)[:, None].expand(-1, 4))
    expected = (points[:, None, None] - dense).norm(dim=-1).amin(dim=1)
    torch.testing.assert_close(bones.distances(points), expected, atol=1e-4, rtol=0)


def test_bounds_keep_the_rays_that_come_within_reach():
    bones, rays = figure_pose().bones, camera_rays(12)
    along = rays.origins[:, None] + torch.linspace(2, 6, 801)[:, None] * rays.directions[:, None]
    closest = bones.distances(along.flatten(0, 1)).reshape(144, -1).amin(dim=-1)
    _, rows = bones.bound(rays, 0.3)
    assert 0 < len(rows) < 144
    assert rows.tolist() == (closest < 0.3).nonzero().flatten().tolist()


@pytest.mark.parametrize(
    ("head", "tail", "depths"),
    [
        ([-0.3, 0.1, 4], [0.3, 0.1, 4], [1.75, 2.25]),
        ([0, 0.1, 4], [0, 0.1, 4], [1.9, 2.1]),
        ([-0.3, 0.1, 0.2], [0.3, 0.1, 0.2], [0, 0.35]),
        ([-0.3, 0.1, -4], [0.3, 0.1, -4], []),
    ],
    ids=["across", "no length", "at the camera", "behind"],
)
def test_bounds_span_half_the_bone_and_the_reach(head, tail, depths):
    ray = Rays(*(torch.tensor([part]) for part in ([0.0, 0, 0], [0.0, 0, 2], [0.01], [0.0], [math.inf])))
    bounded, _ = Bones(torch.tensor([head]).double(), torch.tensor([tail]).double()).bound(ray, 0.2)
    assert torch.cat([bounded.near, bounded.far]).flatten().tolist() == pytest.approx(depths)


def curved(points):
    return points + 0.7 * points.roll(1, dims=-1).sin()


def test_broyden_inverts_a_curved_map():
    truth = torch.randn(200, 3)
    roots, converged = broyden.solve(curved, curved(truth), truth + 0.5 * (torch.rand_like(truth) - 0.5), EXACTLY)
    assert converged.all()
    torch.testing.assert_close(roots, truth, atol=1e-10, rtol=0)


def test_broyden_takes_the_steps_of_the_textbook_form_that_updates_the_jacobian_itself():
    start, target = torch.tensor([0.5, 1.5, -0.9]), curved(torch.tensor([0.9, 1.1, -1.4]))
    point, jacobian = start, torch.autograd.functional.jacobian(curved, start)
    for _ in range(3):
        move = torch.linalg.solve(jacobian, target - curved(point))
        jacobian = jacobian + torch.outer(curved(point + move) - curved(point) - jacobian @ move, move) / (move @ move)
        point = point + move
    (found,), _ = broyden.solve(curved, target[None], start[None], SolverLimits(3, 1e-12))
    torch.testing.assert_close(found, point, atol=1e-5, rtol=0)


def test_broyden_keeps_its_best_point_where_there_is_no_root_or_no_slope():
    starts, targets = torch.tensor([[0.01] * 3, [0.0] * 3, [0.6] * 3]), torch.tensor([[-0.1] * 3] * 2 + [[0.25] * 3])
    roots, converged = broyden.solve(torch.square, targets, starts, SolverLimits(20, 1e-8))
    assert converged.tolist() == [False, False, True]
    torch.testing.assert_close(roots, torch.cat([starts[:2], torch.full((1, 3), 0.5)]))


def test_the_implicit_gradient_equals_finite_differences_of_the_solver():
    skinning, pose = Skinning(BONES, SNARF.net, offsets=True), figure_pose()
    weights = parameters_to_vector(skinning.parameters()).detach()
    weights = weights + 0.02 * torch.randn_like(weights)  # the offsets start at zero
    skin, truth = partial(skinning, pose=pose), 0.3 * torch.randn(20, 3)
    vector_to_parameters(weights, skinning.parameters())
    targets, probe = skin(truth).detach(), torch.randn(20, 3)

    roots = broyden.with_implicit_gradient(skin, truth)
    assert torch.equal(roots, truth)
    gradient = parameters_to_vector(torch.autograd.grad((roots * probe).sum(), list(skinning.parameters())))

    def probed(step):
        vector_to_parameters(weights + step, skinning.parameters())
        moved, converged = broyden.solve(skin, targets, truth, EXACTLY)
        assert converged.all()
        return (moved * probe).sum().item()

    for step in 1e-6 * torch.randn(3, len(weights)):
        assert (gradient @ step).item() == pytest.approx((probed(step) - probed(-step)) / 2, rel=1e-3)


class SplitAtZero(torch.nn.Module):
    """Skinning under which the half of space with x < 0 slides by +1, onto the other half."""

    def forward(self, points, pose):
        return points + (points[:, :1] < 0) * points.new_tensor([1, 0, 0])


@pytest.mark.parametrize(
    ("slope", "cano_dist", "rest_x"), [(1, 1.0, 0.4), (-1, 1.0, -0.6), (1, 0.15, -0.6), (1, 0.01, None)]
)
def test_snarf_takes_the_densest_root_that_is_near_a_bone(slope, cano_dist, rest_x):
    rest, posed = torch.eye(4)[None].clone(), torch.eye(4)[None].clone()
    rest[0, 0, 3], posed[0, 0, 3] = -0.5, 0.5
    pose = make_pose(posed, posed[:, :3, 3], rest, rest[:, :3, 3])
    snarf = Snarf(1, 1, replace(SNARF, cano_dist=cano_dist, solver=SolverLimits(1, 1e-9)))
    snarf.skinning = SplitAtZero()

    def field(codes):
        return Radiance(2 + slope * codes[:, 0], codes[:, :3])

    # The first point has two roots; the second is a root of its own, but far from the bone.
    points = torch.tensor([[0.4, 0, 0], [5, 0, 0]])
    radiance, failed = snarf(Gaussians(points, torch.zeros_like(points)), pose, field)
    assert radiance.densities.tolist() == pytest.approx([0 if rest_x is None else 2 + slope * math.sin(rest_x), 0])
    assert not failed.any()


def test_samples_without_a_root_are_interpolated_along_their_ray():
    depths = torch.tensor([0.0, 1, 2, 5, 6, 7, 8])
    gaps = torch.tensor([[0, 0, 1, 0, 0, 0, 0], [1, 1, 0, 0, 0, 1, 1], [1] * 7]).bool()
    densities = torch.tensor([3.0, 4, 6, 8, 2, 1, 1]) * ~gaps
    means = (depths[:, None] * torch.tensor([0.6, 0, 0.8]) + 1).expand(3, -1, -1)
    filled = fill_gaps(Radiance(densities, densities[..., None].expand(-1, -1, 3) / 10), gaps, means)
    expected = torch.tensor([[3.0, 4, 5, 8, 2, 1, 1], [0, 3, 6, 8, 2, 1, 0], [0] * 7])
    torch.testing.assert_close(filled.densities, expected)
    torch.testing.assert_close(filled.colours[..., 1], expected / 10)


def test_the_model_fills_the_samples_that_its_encoder_fails_on(monkeypatch):
    def encode(samples, pose, field):
        return Radiance(torch.tensor([2.0, 0, 4]), torch.zeros(3, 3)), torch.tensor([False, True, False])

    model, pose = PosedMipNerf(SHAPE, "snarf", SNARF, BONES), figure_pose()
    monkeypatch.setattr(model.encoder, "forward", encode)
    points = pose.bones.heads[0] + torch.tensor([-5, -0.1, 0, 0.1, 5])[None, :, None] * torch.tensor([0, 0, 1])
    assert model.radiance_at(samples_at(points), pose).densities[0].tolist() == pytest.approx([0, 2, 3, 4, 0])


def test_narf_equals_its_definition_bone_by_bone():
    narf, points = Narf(1, BONES), torch.randn(5, 3)
    posed = figure.bone_matrices(torch.rand(BONES, 2))
    first, _, second = narf.scorers
    codes, scores = [], []
    for bone, matrix in enumerate([*posed, torch.eye(4)]):
        local = (points - matrix[:3, 3]) @ matrix[:3, :3]
        codes.append(torch.cat([local.sin(), local.cos()], dim=-1) * math.exp(-1e-3 / 2))
        scores.append((codes[-1] @ first.weight[bone] + first.bias[bone]).relu() @ second.weight[bone])
    expected = torch.cat([share * code for share, code in zip(torch.stack(scores).softmax(0), codes, strict=True)], 1)
    pose = make_pose(posed, figure.bone_tails(posed), posed, figure.bone_tails(posed))
    torch.testing.assert_close(narf.encode(samples_at(points), pose), expected)


def test_the_bone_loss_teaches_each_bone_to_carry_its_own_points():
    skinning, pose = Skinning(BONES, SkinningShape(2, 32, 2), offsets=False), figure_pose()
    optimizer = torch.optim.Adam(skinning.parameters(), 5e-3)
    for _ in range(150):
        optimizer.zero_grad()
        skinning.penalties(pose)["bone_loss"].backward()
        optimizer.step()
    middle = torch.full((BONES,), 0.5)
    posed = skinning(pose.rest_bones.points_along(middle), pose)
    torch.testing.assert_close(posed, pose.bones.points_along(middle), atol=0.02, rtol=0)


def test_the_pose_vector_ignores_where_the_body_stands():
    swings = torch.rand(BONES, 2)
    torch.testing.assert_close(figure_pose(swings, orbit_pose(1, 0.5, 3)).vector, figure_pose(swings).vector)
    torch.testing.assert_close(figure_pose(0 * swings).vector, torch.zeros(9 * BONES))


@pytest.mark.parametrize("shading", ["none", "implicit", "implicit_AO"])
def test_shading_lets_the_pose_change_colour_but_not_density(shading):
    model = PosedMipNerf(replace(SHAPE, shading=shading), "snarf", SNARF, BONES)
    codes = torch.randn(6, model.encoder.width)
    one, other = (model.field(codes, figure_pose().vector) for _ in range(2))
    ratios = one.colours / other.colours
    assert torch.equal(one.densities, other.densities)
    assert torch.equal(one.colours, other.colours) == (shading == "none")
    assert ratios.allclose(ratios[:, :1]) == (shading != "implicit")


@pytest.mark.parametrize("pos_enc", get_args(EncoderName))
def test_rays_that_miss_the_body_show_the_background_and_still_give_gradients(pos_enc):
    model, rays = PosedMipNerf(SHAPE, pos_enc, SNARF, BONES), camera_rays()
    background = torch.rand_like(rays.origins)
    colours = model(rays._replace(directions=-rays.directions), figure_pose(), background, jitter=True).fine
    assert torch.equal(colours, background)
    assert not parameters_to_vector(torch.autograd.grad(colours.sum(), list(model.parameters()))).any()


@pytest.mark.parametrize("pos_enc", get_args(EncoderName))
def test_rendering_is_free_of_chance_and_of_earlier_calls(pos_enc):
    model, pose = PosedMipNerf(SHAPE, pos_enc, SNARF, BONES), figure_pose()
    other_pose, chance = figure_pose(), torch.get_rng_state()
    first, _, again = (model(camera_rays(), each, torch.ones(3), jitter=False) for each in (pose, other_pose, pose))
    assert torch.equal(first.fine, again.fine)
    assert torch.equal(torch.get_rng_state(), chance)


@pytest.mark.parametrize("pos_enc", ["narf", "snarf"])
def test_autocast_spares_the_geometry_and_no_kernel_is_one_that_cuda_refuses(pos_enc):
    torch.set_default_dtype(torch.float32)
    model, pose, rays = PosedMipNerf(SHAPE, pos_enc, SNARF, BONES), figure_pose(), camera_rays()
    called, looked_up = set(), []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            called.add(func.overloadpacket.__name__.rstrip("_"))
            return func(*args, **(kwargs or {}))

    encode = model.encoder.encode
    model.encoder.encode = lambda samples, pose: looked_up.append(samples.means) or encode(samples, pose)
    full = model(rays, pose, torch.ones(3), jitter=False).fine
    first_of_mixed = len(looked_up)
    with Recorder():
        with torch.autocast("cpu", torch.bfloat16):
            mixed = model(rays, pose, torch.ones(3), jitter=False).fine
        mixed.sum().backward()
    assert len(looked_up[0])
    assert torch.equal(looked_up[first_of_mixed], looked_up[0])
    torch.testing.assert_close(mixed, full, atol=0.03, rtol=0)
    assert "index_copy" in called
    assert not called & {"cumsum", "cumprod", "put", "median", "kthvalue", "histc", "bincount", "scatter_reduce"}
