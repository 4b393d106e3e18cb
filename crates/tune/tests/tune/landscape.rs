use tiletune_space::{Rejection, Space};
use tiletune_tune::{Landscape, Outcome, Settings};

use crate::fake::{Fake, bowl, problems, settings, space};
use crate::recorded;

const CLEAN: &str = "\
x,y,status,compile_s,shared_bytes,registers,local_bytes,default_for,quick_1,quick_16,final_1,final_16
1,1,ok,0.31,4096,56,0,1,30.5,1290.25,30,
1,2,ok,0.33,8192,52,0,16,21,80,22,88
2,1,ok,0.40,8192,64,8,,20.125,,24,
2,2,compile_error,0.25,,,,,,,,
9,1,skipped_shared,,,,,,,,,
";

/// `text` with a few seeded bytes replaced, inserted or removed.
pub fn mutated(text: &str, rng: &mut fastrand::Rng) -> Vec<u8> {
    let mut bytes = text.as_bytes().to_vec();
    for _ in 0..rng.usize(1..4) {
        let at = rng.usize(..bytes.len());
        let byte = *rng.choice(b"0129e-.,;\"\n\r\t _[]{}\0\xff\xfe").unwrap();
        let end = (at + rng.usize(..3)).min(bytes.len());
        bytes.splice(at..end, vec![byte; rng.usize(..3)]);
    }
    bytes
}

fn error(text: &str) -> String {
    Landscape::parse(text.as_bytes()).unwrap_err().to_string()
}

#[test]
fn a_replay_screens_by_quick_times_and_chooses_by_final_ones() {
    let replay = Landscape::parse(CLEAN.as_bytes()).unwrap().replay(&space(), &Settings::default()).unwrap();
    assert_eq!(replay.evaluated, 4);
    assert_eq!(replay.choices[0].config, [("x".to_owned(), 1), ("y".to_owned(), 2)]);
    assert_eq!((replay.choices[0].time_us, replay.choices[1].time_us, replay.worst_regret), (22.0, 88.0, 1.0));
}

#[test]
fn a_replay_keeps_to_its_budget_and_to_the_constraints() {
    let landscape = Landscape::parse(CLEAN.as_bytes()).unwrap();
    let replay = landscape.replay(&space(), &settings(1)).unwrap();
    assert_eq!((replay.evaluated, replay.choices[0].regret, replay.worst_regret), (1, 30.0 / 22.0, 1290.25 / 88.0));
    assert!((replay.mean_regret.powi(2) - 30.0 / 22.0 * 1290.25 / 88.0).abs() < 1e-9);
    assert!(landscape.replay(&space(), &settings(0)).is_err());

    let shallow = space().require(|c, _| if c[1] > 1 { Err(Rejection::new("too deep")) } else { Ok(()) });
    assert_eq!(landscape.replay(&shallow, &settings(9)).unwrap().choices[0].time_us, 24.0);
}

#[test]
fn columns_meet_axes_by_name() {
    let landscape = Landscape::parse(CLEAN.as_bytes()).unwrap();
    let space = Space::new([7, 7, 7]).axis("Y", [5], |c| &mut c[0]).axis("z", [1, 2], |c| &mut c[1]);
    let refusal = landscape.replay(&space, &settings(9)).unwrap_err().to_string();
    assert_eq!(refusal, "cannot search: the column \"x\" is none of the space's axes (Y, z)");
    let space = space
        .axis("X", [5], |c| &mut c[2])
        .require(|c, _| if c[1] == 7 { Ok(()) } else { Err(Rejection::new("z moved")) });
    assert_eq!(landscape.replay(&space, &settings(9)).unwrap().mean_regret, 1.0);
}

#[test]
fn files_as_people_save_them_read_alike() {
    let utf16 = |text: &str, unit: fn(u16) -> [u8; 2]| text.encode_utf16().flat_map(unit).collect::<Vec<u8>>();
    let marked = format!("\u{feff}{CLEAN}");
    let quoted: String = CLEAN.lines().map(|line| format!("\"{}\"\n", line.replace(',', "\",\""))).collect();
    let status_first = CLEAN.lines().map(|line| {
        let mut cells: Vec<&str> = line.split(',').collect();
        cells[..3].rotate_right(1);
        cells.join(",") + "\n"
    });
    let status_first: String = status_first.collect();
    let texts = [
        marked.clone(),
        quoted,
        status_first,
        CLEAN.replace("final_16\n", "final_16,remark\n").replace(",88\n", ",88,rerun\n"),
        CLEAN.replace('\n', "\r\n"),
        CLEAN.replace('\n', "\r"),
        CLEAN.replace('\n', "\n\n,,,\n"),
        CLEAN.replace('\n', ",\n"),
        CLEAN.replace(",\n", "\n"),
        CLEAN.replace(',', "\t"),
        CLEAN.replace(',', " | "),
        CLEAN.replace(',', ";").replace('.', ","),
        CLEAN.replace("4096", "4096.0").replace("\n2,", "\n2.0,").replace(",16,", ",16.0,"),
        CLEAN.to_uppercase().replace("X,Y", "x,y"),
        format!("sep=,\nMeasured on Monday\n\n{CLEAN}"),
        format!("{CLEAN}{CLEAN}"),
    ];
    let encodings =
        [utf16(&marked, u16::to_le_bytes), utf16(&marked, u16::to_be_bytes), utf16(CLEAN, u16::to_le_bytes)];
    let clean = Landscape::parse(CLEAN.as_bytes()).unwrap();
    for bytes in texts.map(String::into_bytes).into_iter().chain(encodings) {
        assert_eq!(Landscape::parse(&bytes).unwrap(), clean, "{}", String::from_utf8_lossy(&bytes));
    }
}

#[test]
fn faults_name_the_line_and_the_cell() {
    let cases = [
        ("30.5", "fast", "line 2: quick_1 is \"fast\", which is not a time"),
        ("30.5", "-3", "line 2: quick_1 is \"-3\""),
        ("30.5", "Infinity", "line 2: quick_1 is \"Infinity\""),
        ("30.5", "\"1,234\"", "line 2: quick_1 is \"1,234\""),
        ("\n2,1,", "\n\n\n2.5,1,", "line 6: x is \"2.5\", which is not a whole number"),
        ("\n2,1,", "\n4294967296,1,", "line 4: x is \"4294967296\""),
        ("\n2,1,", "\n1,1,", "line 4: this config is on line 2 too"),
        (",16,", ",1,", "line 3: line 2 is the default for batch size 1 too"),
        (",88", ",88,5", "line 3: the row has 13 cells, and the header 12"),
        ("compile_error", "fine", "line 5: status is \"fine\""),
        ("quick_16", "quick_big", "line 1: column \"quick_big\" does not name a batch size"),
        ("x,y", "x,X", "line 1: there are two columns called \"x\""),
        ("status", "state", "no header with a `status` column"),
    ];
    for (from, to, expected) in cases {
        let error = error(&CLEAN.replace(from, to));
        assert!(error.contains(expected), "{error}");
    }
    assert!(error(CLEAN.lines().next().unwrap()).contains("no configs"));
    assert!(error(&format!("x,status{}", ",".repeat(2000))).contains("more than 1024 columns"));
    assert!(error(&" ".repeat(65 << 20)).contains("larger than 64 MiB"));
}

#[test]
fn damaged_files_are_refused_in_one_line_or_replay() {
    let mut rng = fastrand::Rng::with_seed(4);
    let mut replayed = 0;
    for _ in 0..5000 {
        match Landscape::parse(&mutated(CLEAN, &mut rng)).and_then(|landscape| landscape.replay(&space(), &settings(3)))
        {
            Ok(replay) => {
                assert!(replay.evaluated <= 3 && replay.mean_regret.is_finite());
                replayed += 1;
            }
            Err(error) => assert!(!error.to_string().contains('\n'), "{error}"),
        }
    }
    assert!(replayed > 250);
}

#[test]
fn recorded_files_survive_writing() {
    for landscape in recorded::NAMES.map(recorded::landscape) {
        assert!(Landscape::parse(landscape.to_csv().as_bytes()).unwrap() == landscape);
    }
}

#[test]
fn a_recording_replays_to_the_same_winners() {
    let space = space().require(|c, _| if c[0] == 8 { Err(Rejection::new("too much shared memory")) } else { Ok(()) });
    let mut fake = Fake::new(|config, batch_size, _| match (config, batch_size) {
        ([7, 8], _) | ([7, 7], 2) => Outcome::BuildFailed("no".to_owned()),
        _ => bowl(config, batch_size),
    });
    let (landscape, summary) =
        Landscape::record(&space, &problems(&[6, 2]), &settings(1), &mut fake, &mut |_| ()).unwrap();
    let csv = landscape.to_csv();
    for line in [
        "x,y,status,compile_s,shared_bytes,registers,local_bytes,default_for,quick_2,quick_6,final_2,final_6",
        "1,1,ok,0.25,1024,40,0,2 6,135,207,135,207",
        "7,7,ok,0.25,7168,40,0,,,111,,111",
        "7,8,compile_error,0.25,7168,40,0,,,,,",
        "8,1,skipped_shared,,,,,,,,,",
    ] {
        assert!(csv.lines().any(|other| other == line), "{line} is not in\n{csv}");
    }
    assert_eq!((landscape.config_count(), summary.evaluated), (64, 56));
    let replay = Landscape::parse(csv.as_bytes()).unwrap().replay(&space, &settings(40)).unwrap();
    assert_eq!((replay.choices[1].config[0].1, replay.worst_regret), (6, 1.0));
}
