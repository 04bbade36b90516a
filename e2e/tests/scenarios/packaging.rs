//! Each way of installing gives a binary that does the job away from the checkout.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use drover_e2e::cluster::Object;
use drover_e2e::pool::Pool;
use drover_e2e::{Lab, tools};

const LIBRARIES: [&str; 2] = ["drover-core", "drover-controller"];

/// One test for both, because they take turns at cargo's lock in any case.
#[tokio::test]
async fn a_git_install_and_the_package_each_launch_a_worker() -> Result<()> {
    let scratch = tempfile::tempdir()?;
    let repository = snapshot_of_checkout()?;
    let mut from_git = tools::cargo();
    from_git.args(["install", "--git"]).arg(format!("file://{}", repository.display()));
    let from_git = install(from_git, &scratch.path().join("git"))?;

    let unpacked = scratch.path().join("unpacked");
    unpack_crates(&repository, scratch.path(), &unpacked)?;
    // The two libraries are in no registry, so the binary's crate is pointed at their unpacked copies.
    let patches = LIBRARIES.map(|name| format!("--config=patch.crates-io.{name}.path={:?}", unpacked.join(name)));
    run(tools::cargo().current_dir(unpacked.join("drover")).args(&patches).args(["fetch", "--quiet"]))?;
    let mut from_package = tools::cargo();
    from_package.args(["install", "--path"]).arg(unpacked.join("drover")).args(&patches);
    let from_package = install(from_package, &scratch.path().join("crate"))?;

    fs::remove_dir_all(unpacked)?;
    fs::remove_dir_all(repository)?;
    for binary in [from_git, from_package] {
        launch_a_worker(binary).await?;
    }
    Ok(())
}

#[tokio::test]
async fn the_release_has_matching_checksums_and_its_archive_launches_a_worker() -> Result<()> {
    let scratch = tempfile::tempdir()?;
    let mut release = tools::outside_cargo(tools::checkout().join("hack/release"));
    release.args(["--repository=registry.example.com/drover", "--binary"]).arg(tools::drover_binary()?);
    run(release.arg("--output").arg(scratch.path()))?;
    let bash = |script: &str| run(Command::new("bash").current_dir(scratch.path()).args(["-euc", script]));
    assert_eq!(bash("sha256sum --check SHA256SUMS")?.matches(": OK").count(), 4);

    let sbom: serde_json::Value = serde_json::from_str(&bash("cat *.cdx.json")?)?;
    let has_crate =
        |name: &str| sbom.items("/components").iter().any(|it| it["name"] == name && it["licenses"][0].is_object());
    assert!(has_crate("aws-sdk-ec2") && !has_crate("proptest"));
    let helm = tools::cached("validators/helm", "hack/validators")?;
    let objects = bash(&format!("HOME=$PWD {} template --kube-version 1.34.3 drover-*.tgz", helm.display()))?;
    let image = format!("registry.example.com/drover:{}", sbom.text("/metadata/component/version"));
    assert!(objects.contains(&image) && objects.contains("kind: CustomResourceDefinition"));
    assert!(bash("tar --extract --to-stdout --file *.image.tar index.json")?.contains(&image));
    assert!(
        include_str!("../../../manifests/chart/Chart.yaml")
            .contains(&format!("appVersion: {}\n", sbom.text("/metadata/component/version")))
    );

    bash("tar --extract --strip-components=1 --file *.tar.gz")?;
    launch_a_worker(scratch.path().join("drover")).await
}

async fn launch_a_worker(binary: PathBuf) -> Result<()> {
    let lab = Lab::builder().binary(binary).start().await?;
    let _drover = lab.drover().start().await?;
    lab.create(&Pool::new("web", 1)).await?;
    lab.settled("web").await?;
    lab.delete_everything().await?;
    lab.finish()
}

fn run(command: &mut Command) -> Result<String> {
    let output = command.output()?;
    ensure!(output.status.success(), "{command:?} failed:\n{}", String::from_utf8_lossy(&output.stderr));
    Ok(String::from_utf8(output.stdout)?)
}

/// Packages the three crates, and unpacks each into the folder of its name.
fn unpack_crates(repository: &Path, target: &Path, folder: &Path) -> Result<()> {
    let arguments = ["package", "--workspace", "--exclude=drover-e2e", "--locked", "--no-verify", "--target-dir"];
    run(tools::cargo().current_dir(repository).args(arguments).arg(target))?;
    for archive in fs::read_dir(target.join("package"))?.flatten() {
        let file = archive.file_name().display().to_string();
        let Some((name, _version)) = file.strip_suffix(".crate").and_then(|stem| stem.rsplit_once('-')) else {
            continue;
        };
        fs::create_dir_all(folder.join(name))?;
        // -m gives the files today's date, so that cargo cannot take an earlier build for theirs.
        let mut tar = Command::new("tar");
        run(tar.current_dir(folder.join(name)).args(["--strip-components=1", "-xmf"]).arg(archive.path()))?;
    }
    Ok(())
}

/// A repository with the checkout's files as they are now, committed or not.
fn snapshot_of_checkout() -> Result<PathBuf> {
    let repository = Path::new(env!("CARGO_TARGET_TMPDIR")).join("snapshot");
    fs::remove_dir_all(&repository).ok();
    let listing = ["ls-files", "-z", "--cached", "--others", "--exclude-standard"];
    let files = run(Command::new("git").current_dir(tools::checkout()).args(listing))?;
    for file in files.split('\0').filter(|file| tools::checkout().join(file).is_file()) {
        let copy = repository.join(file);
        fs::create_dir_all(copy.parent().context("no folder")?)?;
        fs::copy(tools::checkout().join(file), copy)?;
    }
    for step in ["init", "add --all", "-c user.name=lab -c user.email=lab@example.invalid commit --message=snapshot"] {
        let mut git = Command::new("git");
        git.env_clear().env("PATH", std::env::var_os("PATH").unwrap_or_default());
        run(git.current_dir(&repository).args(step.split(' ')))?;
    }
    Ok(repository)
}

/// Builds in the tests' own target folder, where the dependencies are ready.
fn install(mut cargo: Command, root: &Path) -> Result<PathBuf> {
    let target = Path::new(env!("CARGO_TARGET_TMPDIR")).parent().context("no target folder")?;
    // Other settings give the build other file names, so it neither reuses nor spoils the checkout's.
    let settings = ["--config=profile.dev.debug=false", "--config=build.incremental=false"];
    run(cargo.args(["--debug", "--locked"]).args(settings).arg("--target-dir").arg(target).arg("--root").arg(root))?;
    Ok(root.join("bin/drover"))
}
