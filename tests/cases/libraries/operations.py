"""Operations that PyTorch hands to cuSOLVER, cuSPARSE and cuDNN.

Each function makes its inputs, and returns the work whose memory is measured. The script runs each row of
measured.json, which has the peaks of PyTorch 2.11 on an H100, and prints the row with the peak that it finds.
"""

import json
from pathlib import Path

import torch
from torch import linalg
from torch.nn import functional


def dense(*shape, dtype="float32"):
    return torch.randn(shape, dtype=getattr(torch, dtype), device="cuda")


def with_backward(function, *inputs):
    def run():
        results = function(*[each.requires_grad_() for each in inputs])
        results = results if isinstance(results, tuple) else [results]
        sum(each.abs().sum() for each in results if each.requires_grad).backward()

    return run


SOLVERS = {
    "cholesky": linalg.cholesky,
    "cholesky_inverse": torch.cholesky_inverse,
    "cholesky_solve": lambda a: torch.cholesky_solve(a[..., :8], a),
    "cond": linalg.cond,
    "det": linalg.det,
    "eig": linalg.eig,
    "eigh": linalg.eigh,
    "eigvals": linalg.eigvals,
    "eigvalsh": linalg.eigvalsh,
    "householder_product": lambda a: linalg.householder_product(a, a[..., 0, :]),
    "inv": linalg.inv,
    "ldl": lambda a: linalg.ldl_solve(*linalg.ldl_factor(a.detach()), a.detach()[..., :8]) * a[..., :8],
    "lstsq": lambda a: linalg.lstsq(a, a[..., :8]).solution,
    "lu": linalg.lu,
    "lu_solve": lambda a: linalg.lu_solve(*linalg.lu_factor(a), a[..., :8]),
    "matrix_exp": lambda a: linalg.matrix_exp(a / a.shape[-1]),
    "matrix_power": lambda a: linalg.matrix_power(a, -2),
    "matrix_rank": lambda a: linalg.matrix_rank(a) * a.sum(),
    "nuclear_norm": lambda a: linalg.matrix_norm(a, "nuc"),
    "ormqr": lambda a: torch.ormqr(*torch.geqrf(a.detach()), a),
    "pinv": linalg.pinv,
    "qr": linalg.qr,
    "slogdet": linalg.slogdet,
    "solve": lambda a: linalg.solve(a, a[..., :8]),
    "solve_triangular": lambda a: linalg.solve_triangular(a, a, upper=True),
    "svd": lambda a: linalg.svd(a, full_matrices=False),
    "svd_full": linalg.svd,
    "svd_gesvd": lambda a: linalg.svd(a, full_matrices=False, driver="gesvd"),
    "svd_gesvda": lambda a: linalg.svd(a, full_matrices=False, driver="gesvda"),
    "svd_lowrank": lambda a: torch.svd_lowrank(a, 8),
    "svdvals": linalg.svdvals,
}


def solver(name, shape, dtype, has_backward):
    """A square matrix is made positive definite."""
    matrix = dense(*shape, dtype=dtype)
    if shape[-1] == shape[-2]:
        matrix = matrix @ matrix.mH / shape[-1] + torch.eye(shape[-1], device="cuda")
    return with_backward(SOLVERS[name], matrix) if has_backward else lambda: SOLVERS[name](matrix)


def sparse(rows, columns, entries, layout, dtype="float32", skew=1):
    """Some of the entries coincide. A `skew` above 1 crowds them into the first rows and columns."""
    indices = (torch.rand(2, entries, dtype=torch.float64) ** skew * torch.tensor([[rows], [columns]])).long()
    matrix = torch.sparse_coo_tensor(indices, torch.ones(entries, dtype=getattr(torch, dtype)), (rows, columns))
    if layout != "uncoalesced":
        matrix = matrix.coalesce()
    if layout in ("csr", "csc", "bsr"):
        matrix = matrix.to_sparse(
            layout=getattr(torch, f"sparse_{layout}"), blocksize=(4, 4) if layout == "bsr" else None
        )
    return matrix.cuda()


def sparse_times_dense(rows, columns, entries, width, layout, dtype, has_backward):
    matrix, other = sparse(rows, columns, entries, layout, dtype), dense(columns, width, dtype=dtype)
    return with_backward(lambda other: matrix @ other, other) if has_backward else lambda: matrix @ other


def sparse_times_vector(rows, columns, entries, layout, dtype):
    matrix, vector = sparse(rows, columns, entries, layout, dtype), dense(columns, dtype=dtype)
    return lambda: matrix @ vector


def sparse_times_sparse(rows, inner, columns, left_entries, right_entries, layout, dtype, skew):
    left = sparse(rows, inner, left_entries, layout, dtype, skew)
    right = sparse(inner, columns, right_entries, layout, dtype, skew)
    return lambda: left @ right


def sampled_product(rows, columns, entries, width, dtype):
    pattern = sparse(rows, columns, entries, "csr", dtype)
    left, right = dense(rows, width, dtype=dtype), dense(width, columns, dtype=dtype)
    return lambda: torch.sparse.sampled_addmm(pattern, left, right)


def sparse_triangular_solve(rows, entries, width, layout, dtype):
    matrix, right = sparse(rows, rows, entries, layout, dtype), dense(rows, width, dtype=dtype)
    return lambda: torch.triangular_solve(right, matrix, unitriangular=layout == "csr")


SPARSE_OPERATIONS = {
    "add": lambda a, b: a + b,
    "add_and_coalesce": lambda a, b: (a + b).coalesce(),
    "batched_product": lambda a, b: torch.bmm(torch.stack([a, b]), dense(2, a.shape[1], 16)),
    "coalesce": lambda a, b: a.coalesce(),
    "from_dense": lambda a, b: a.to_dense().to_sparse(layout=a.layout),
    "index_select": lambda a, b: a.index_select(0, torch.arange(0, len(a), 3, device="cuda")),
    "learned_values": lambda a, b: torch.sparse.mm(a.requires_grad_(), dense(a.shape[1], 16)).sum().backward(),
    "mask": lambda a, b: dense(*a.shape).sparse_mask(a),
    "multiply": lambda a, b: a * b,
    "scale": lambda a, b: (a * 2).sqrt(),
    "softmax": lambda a, b: torch.sparse.softmax(a, 1),
    "sum_rows": lambda a, b: torch.sparse.sum(a, 1) if a.is_sparse else a.sum(1, keepdim=True),
    "to_bsr": lambda a, b: a.to_sparse_bsr((4, 4)),
    "to_coo": lambda a, b: a.to_sparse_coo(),
    "to_csc": lambda a, b: a.to_sparse_csc(),
    "to_csr": lambda a, b: a.to_sparse_csr(),
    "to_dense": lambda a, b: a.to_dense(),
    "to_host": lambda a, b: a.cpu(),
    "transposed_product": lambda a, b: a.t() @ dense(len(a), 16),
}


def sparse_operation(name, rows, columns, entries, layout):
    first, second = (sparse(rows, columns, entries, layout) for _ in range(2))
    return lambda: SPARSE_OPERATIONS[name](first, second)


def sparse_embedding(rows, width, lookups, optimizer_name):
    embedding = torch.nn.Embedding(rows, width, sparse=True, device="cuda")
    optimizer = getattr(torch.optim, optimizer_name)(embedding.parameters(), lr=0.1)
    indices = torch.randint(rows, (lookups,)).cuda()

    def run():
        embedding(indices).sum().backward()
        optimizer.step()

    return run


def ctc(frames, batch, classes, labels, kind):
    """PyTorch takes cuDNN's loss for targets of int32 in one row."""
    targets = torch.randint(1, classes, (batch, labels))
    lengths = [torch.full((batch,), frames), torch.randint(labels // 2, labels + 1, (batch,))]
    lengths[1][0] = labels
    if kind != "native":
        targets, lengths = targets[torch.arange(labels) < lengths[1][:, None]].int(), [each.int() for each in lengths]
    targets, lengths = targets.cuda(), [each.cuda() for each in lengths]
    scores = dense(frames, batch, classes).log_softmax(2)
    return with_backward(lambda scores: functional.ctc_loss(scores, targets, *lengths), scores)


def attention(batch, heads, key_heads, queries, keys, width, mask, dropout, has_backward):
    shapes = [(queries, heads), (keys, key_heads), (keys, key_heads)]
    inputs = [dense(batch, *shape, width, dtype="bfloat16").transpose(1, 2) for shape in shapes]
    options = {"dropout_p": dropout, "is_causal": mask == "causal", "enable_gqa": heads != key_heads}
    if mask in ("bias", "learned", "boolean"):
        bias = dense(batch, 1, queries, keys, dtype="bfloat16").requires_grad_(mask == "learned")
        options["attn_mask"] = bias > -3 if mask == "boolean" else bias

    def attend(*inputs):
        return functional.scaled_dot_product_attention(*inputs, **options)

    return with_backward(attend, *inputs) if has_backward else lambda: attend(*inputs)


def take_cublas_workspaces():
    """PyTorch keeps one for each thread, which would count towards the first operation."""
    with_backward(lambda a: functional.linear(a, a, a[0]), dense(64, 64))()


def peak_bytes(run):
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    torch.cuda.reset_peak_memory_stats()
    run()
    return torch.cuda.memory_stats()["requested_bytes.all.peak"] - before


def prepare(operation, *arguments):
    torch.manual_seed(0)
    return globals()[operation](*arguments)


if __name__ == "__main__":
    take_cublas_workspaces()
    for row in json.loads(Path(__file__).with_name("measured.json").read_text()):
        print(json.dumps({**row, "peak_bytes": peak_bytes(prepare(*row["call"]))}), flush=True)
