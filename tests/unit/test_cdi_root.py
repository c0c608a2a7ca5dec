import pytest

from cdi.root import Root


@pytest.mark.parametrize(
    ("links", "path", "expected"),
    [
        ({}, "/usr//./lib/../lib/file", "/usr/lib/file"),
        ({}, "/../..", "/"),
        ({}, "/usr/lib/absent", None),
        ({}, "/usr/lib/file/below", None),
        ({"/lib": "usr/lib"}, "/lib/file", "/usr/lib/file"),
        ({"/lib": "usr/lib"}, "/lib/..", "/usr"),
        ({"/a/b": "/c/d", "/c/d": "/usr/lib/file"}, "/a/b", "/usr/lib/file"),
        ({"/a/b": "../../../../usr/lib/file"}, "/a/b", "/usr/lib/file"),
        ({"/a": "b", "/b": "/a"}, "/a", None),
    ],
)
def test_links_are_followed_as_if_the_tree_were_the_root(tree, links, path, expected):
    tree.put("/usr/lib/file")
    for link, target in links.items():
        tree.link(link, target)
    assert tree.root.resolve(path) == expected


def test_a_link_never_leads_to_our_own_files(tree, tmp_path):
    (tmp_path / "ours").write_text("outside")
    tree.link("/absolute", tmp_path)
    tree.link("/relative", "../ours")
    assert tree.root.listdir("/absolute") == []
    assert tree.root.read("/absolute/ours") == tree.root.read("/relative") == b""


def test_a_subtree_keeps_its_name_on_the_host_and_is_searched_where_it_is(tree):
    tree.put("/run/nvidia/driver/file")
    tree.link("/var/run", "/run")
    below = tree.root.below("/var/run/nvidia/driver")
    assert below == Root("/var/run/nvidia/driver", f"{tree.folder}/run/nvidia/driver")
    assert below.on_host("/file") == "/var/run/nvidia/driver/file"
    assert tree.root.below("/absent") is None
