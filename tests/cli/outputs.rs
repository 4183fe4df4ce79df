//! Writing a file loses no other, and leaves no part of itself behind.

use crate::samples::{CLASSIFIER, classifier};
use crate::{Project, words};

#[track_caller]
fn assert_spared(project: &Project, command: &str, file: &str) {
    let before = project.read(file);
    project.fails(&words(command), &[file, "would be lost"]);
    assert!(project.read(file) == before, "{command}");
}

#[test]
fn no_output_replaces_a_file_that_is_read() {
    let project = Project::new();
    let row = |row: usize| format!("{}.5,{}.25,{}\n", row % 7, row % 5, ["cat", "dog"][row % 2]);
    project.write(
        "t.csv",
        format!("a,b,kind\n{}", String::from_iter((0..40).map(row))),
    );
    project.write("new.csv", "a,b\n1,2\n");
    for command in ["init t.csv", "train --max-steps 3", "export --tflite"] {
        project.ok(&words(command));
    }
    for (command, file) in [
        ("predict model.ini new.csv -o ./new.csv", "new.csv"),
        ("predict model.tflite new.csv -o new.csv", "new.csv"),
        ("predict model.ini new.csv -o t.csv", "t.csv"),
        (
            "export --bin -o runs/model/best.safetensors",
            "runs/model/best.safetensors",
        ),
        ("export --tflite --header t.csv", "t.csv"),
        ("init t.csv --force -o t.csv", "t.csv"),
        ("predict model.tflite new.csv --ids t.csv -o t.csv", "t.csv"),
    ] {
        assert_spared(&project, command, file);
    }
    project.write("other.csv", project.read("t.csv"));
    project.ok(&words(
        "train --weights runs/model/best.safetensors --set train_set.path=other.csv --max-steps 3",
    ));
    for file in ["t.csv", "other.csv", "runs/model/1/best.safetensors"] {
        assert_spared(&project, &format!("export --tflite -o {file}"), file);
    }
}

#[test]
fn no_output_replaces_a_backbone_however_deep() {
    let project = classifier();
    project.write("outer.ini", "[inner]\nbackbone = inner.ini");
    project.write("inner.ini", "[wide]\ntype = fully_connected\nunit = 5");
    let outer = "[outer]\nbackbone = outer.ini\n[hidden]";
    project.write("model.ini", CLASSIFIER.replace("[hidden]", outer));
    for file in ["outer.ini", "inner.ini"] {
        assert_spared(&project, &format!("export --ini -o {file}"), file);
    }
}

#[test]
fn a_pretrained_file_is_spared_or_kept() {
    let project = classifier();
    project.ok(&words(
        "train --set Model.save_path=base.safetensors --set Model.save_best_path=base.bin",
    ));
    project.ok(&words("train --weights base.safetensors"));
    for format in ["--adapter-only", "--tflite", "--ini"] {
        assert_spared(
            &project,
            &format!("export {format} -o base.safetensors"),
            "base.safetensors",
        );
    }

    // As NNTrainer's users do, these write the tuned weights back.
    for commands in [
        &[
            "train --weights base.bin --set Model.save_path=base.bin",
            "train --resume --set Model.epochs=6 --set Model.save_path=base.bin",
        ],
        &["train --weights base.bin", "export --bin -o base.bin"],
    ] {
        let base = project.read("base.bin");
        commands
            .iter()
            .for_each(|command| drop(project.ok(&words(command))));
        assert!(project.read("base.bin") != base);
        assert!(project.read("runs/model/started-from.bin") == base);
    }
    assert!(project.path("runs/model/3/started-from.bin").exists());
}

#[cfg(unix)]
#[test]
fn a_replaced_file_keeps_its_mode_and_its_links() {
    use std::os::unix::fs::PermissionsExt;
    let project = classifier();
    project.shell("touch private.ini; chmod 640 private.ini; ln -s private.ini link.ini; ln -s absent.ini dangling.ini");
    for (link, file) in [("link.ini", "private.ini"), ("dangling.ini", "absent.ini")] {
        project.ok(&["export", "--ini", "-o", link]);
        assert!(project.path(link).is_symlink() && project.read_text(file).starts_with("[Model]"));
    }
    let mode = project
        .path("private.ini")
        .metadata()
        .unwrap()
        .permissions()
        .mode();
    assert_eq!(mode & 0o777, 0o640);
}

#[cfg(unix)]
#[test]
fn a_stream_gets_the_file_and_nothing_else() {
    let project = classifier();
    project.ok(&words("train"));
    project.ok(&words("export --bin"));
    let weights = project.read("model.bin");
    let done = project.shell(
        "set -e; echo earlier | tee appended > third; mkfifo pipe; cat pipe > piped &
         \"$0\" export --bin -o pipe; wait
         \"$0\" export --bin -o /dev/stdout >> appended
         \"$0\" export --bin -o /dev/fd/3 3>> third; test -p pipe",
    );
    assert_eq!(done.code, Some(0), "{}", done.stderr);
    assert!(project.read("piped") == weights);
    for file in ["appended", "third"] {
        assert!(project.read(file) == [b"earlier\n", &weights[..]].concat());
    }
}

#[cfg(target_os = "linux")]
#[test]
fn a_kill_while_writing_leaves_no_partial_file() {
    let project = classifier();
    project.ok(&["train"]);
    project.write_floats("inputs.dat", &crate::random_floats(1, 4000));
    let files = || project.path("").read_dir().unwrap().count();
    let before = files();
    // Passing the limit on the size of files kills the process.
    let killed = project
        .shell("ulimit -c 0; ulimit -f 4; exec \"$0\" predict model.ini inputs.dat -o out.csv");
    assert_eq!((killed.code, files()), (None, before));
}
