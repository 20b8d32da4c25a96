//! The layouts and options of CSV.

use super::{CLEAN, Folder};

#[tokio::test]
async fn csv_as_people_save_it_reads_like_the_clean_file() {
    let variants = [
        "id,name,price,day\n1,\"a, b\",1.5,2024-01-02\n2,Zoë,,2024-03-25\n",
        "\u{feff}id,name,price,day\r\n1,\"a, b\",1.5,2024-01-02\r\n2,Zoë,,2024-03-25",
        "id,name,price,day\r1,\"a, b\",1.5,2024-01-02\r2,Zoë,,2024-03-25\r",
        "id;name;price;day\n1;a, b;1.5;02.01.2024\n2;Zoë;;25.03.2024\n",
        "id\tname\tprice\tday\n1\ta, b\t15e-1\t2024/01/02\n2\tZoë\t\t2024/03/25\n",
        "id|name|price|day\n1|a, b|1.5|1/2/2024\n2|Zoë||3/25/2024\n",
        "id, name, price, day\n1, \"a, b\", 1.5, 2024-01-02\n2, Zoë, , 2024-03-25\n",
        "\nid ,name ,price ,day ,\n1,\"a, b\",1.5,2024-01-02,\n  \n2,Zoë,,2024-03-25,\n,,,,\n",
        "\"id\";\"name\";\"price\";\"day\"\n\"1\";\"a, b\";\"1.5\";\"2 Jan 2024\"\n\"2\";\"Zoë\";\"\";\"25 Mar 2024\"\n",
    ];
    for text in variants {
        let folder = Folder::with(&[("a [1]/f.CSV", text)]);
        assert_eq!(
            folder.read("from 'a [1]/f.CSV'").await.unwrap(),
            CLEAN,
            "{text:?}"
        );
    }
}

#[tokio::test]
async fn a_doubtful_csv_names_the_line_and_the_option_that_settles_it() {
    // The file, words of the error, and the result with that option.
    let cases = [
        (
            "Report\n\nid,v\n1,2\n",
            "line 1",
            "skip=2",
            "id Int64, v Int64; 1|2",
        ),
        (
            "Report,\nid,v\n1,2\n",
            "line 1",
            "skip=1",
            "id Int64, v Int64; 1|2",
        ),
        (
            "sep=;\nid;v\n1;2\n",
            "line 1",
            "skip=1",
            "id Int64, v Int64; 1|2",
        ),
        (
            "d\n01/02/2024\n",
            "line 2",
            "dateformat='%d/%m/%Y'",
            "d Date32; 2024-02-01",
        ),
        (
            "a,b\r\n1,2\r\n3\r\n",
            "line 3",
            "null_padding=true",
            "a Int64, b Int64; 1|2; 3|NULL",
        ),
        (
            "a,b\n1,\"x\n2,y\n",
            "line 2",
            "quote=''",
            "a Int64, b Utf8View; 1|\"x; 2|y",
        ),
        (
            "a,b\n1,\"x\\\"y\"\n",
            "line 2",
            "escape='\\'",
            "a Int64, b Utf8View; 1|x\"y",
        ),
        (
            "a;b,c\n1;2,3\n",
            "separator",
            "delim=';'",
            "a Int64, b,c Utf8View; 1|2,3",
        ),
    ];
    for (text, cause, option, expected) in cases {
        let folder = Folder::with(&[("f.csv", text)]);
        folder
            .refuses("from 'f.csv'", &["f.csv", cause, option])
            .await;
        folder
            .gives(&format!("from read_csv('f.csv', {option})"), expected)
            .await;
    }
}

#[tokio::test]
async fn csv_options_mean_what_they_do_in_duckdb() {
    let cases = [
        ("a,b\n", "header=true", "a Utf8View, b Utf8View"),
        ("", "columns={'a': 'int'}", "a Int32"),
        (
            "a,b\n1,\"x\ny\"\n",
            "sep=','",
            "a Int64, b Utf8View; 1|x\ny",
        ),
        (
            "1,x\n2,y\n",
            "auto_detect=true",
            "column0 Int64, column1 Utf8View; 1|x; 2|y",
        ),
        ("1,x\n", "names=['n', 's']", "n Int64, s Utf8View; 1|x"),
        (
            "a,A,\n1,2,3\n",
            "all_varchar=true",
            "a Utf8View, A_1 Utf8View, column2 Utf8View; 1|2|3",
        ),
        (
            "a,b\n007,NA\n8,1\n",
            "types={'A': 'int'}, nullstr='NA'",
            "a Int32, b Int64; 7|NULL; 8|1",
        ),
        (
            "b,a\n1.25,2\n",
            "columns={'a': 'int', 'b': 'decimal(5,2)'}",
            "a Int32, b Decimal128(5, 2); 2|1.25",
        ),
        (
            "a;b\n1,5;1.234\n",
            "decimal_separator=','",
            "a Float64, b Utf8View; 1.5|1.234",
        ),
        (
            "t\n02.01.24 03h04\n",
            "timestampformat='%d.%m.%y %Hh%M'",
            "t Timestamp(µs); 2024-01-02T03:04:00",
        ),
        (
            "a\n1\n",
            "filename=true",
            "a Int64, filename Utf8View; 1|f.csv",
        ),
    ];
    for (text, options, expected) in cases {
        Folder::with(&[("f.csv", text)])
            .gives(&format!("from read_csv('f.csv', {options})"), expected)
            .await;
    }
}

#[tokio::test]
async fn a_column_that_stays_text_against_its_looks_is_named_in_a_warning() {
    let folder = Folder::with(&[("f.csv", "zip;price\n02134;1,5\n10001;2,25\n")]);
    let warnings = folder.build("from 'f.csv'").await.warnings;
    assert!(
        matches!(&warnings[..], [accrete::Warning::File { cause, .. }] if cause.contains("`price`") && cause.contains("decimal_separator")),
        "{warnings:?}"
    );
    folder
        .gives(
            "from built",
            "zip Utf8View, price Utf8View; 02134|1,5; 10001|2,25",
        )
        .await;
}

#[tokio::test]
async fn columns_of_several_files_match_by_name() {
    let folder = Folder::with(&[
        ("1.csv", "id,v\n1,2\n"),
        ("2.csv", "V;ID\n2.5;2\n"),
        ("3.csv", ""),
        ("4.csv", "id,w\n4,x\n"),
    ]);
    folder
        .gives("from '[1-3].csv'", "id Int64, v Float64; 1|2.0; 2|2.5")
        .await;
    folder
        .refuses("from '?.csv'", &["4.csv", "`v`", "union_by_name"])
        .await;
    let union = "from read_csv(['4.csv', '1.csv'], union_by_name=true)";
    folder
        .gives(union, "id Int64, w Utf8View, v Int64; 4|x|NULL; 1|NULL|2")
        .await;
}
