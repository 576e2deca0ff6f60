"""The formats that we know and do not read, each with the export that we do."""

_SHEET = "Excel's workbooks are not read; save the sheet as CSV"
REFUSED_SUFFIXES = {
    ".slp": "SLEAP's project files are not read; use its Export Analysis HDF5 or Export Analysis CSV",
    ".mvnx": "Xsens' MVNX files are not read; export BVH or C3D from MVN",
    ".mvn": "Xsens' MVN files are not read; export BVH or C3D from MVN",
    ".qtm": "Qualisys' QTM files are not read; export C3D",
    ".tak": "Motive's takes are not read; export C3D, TRC or BVH",
    ".fbx": "FBX files are not read; export BVH, as Blender and MotionBuilder can",
    ".amc": "Acclaim's AMC files are not read; give the C3D or BVH files of the same takes",
    ".mot": "OpenSim's MOT files hold angles or forces; give the TRC files of the markers",
    ".pkl": "a pickle is read as a whole data set in PYSKL's form, or as one clip with --format mmaction2",
    ".xlsx": _SHEET,
    ".xls": _SHEET,
    ".parquet": "Parquet files are not read; pandas turns one into CSV with read_parquet and to_csv",
}
# By how a table starts. These mix markers with forces or rotations, whose columns would pass for joints.
REFUSED_TABLES = {
    r'"?(Trajectories|Devices|Model Outputs|Segments|Joints|Objects|Events)[\s",;]+\d+[",;\t ]*[\r\n]': (
        "Vicon's text exports are not read; export C3D or TRC from Nexus"
    ),
    r'"?Format Version"?[,;\t].*Take Name': "Motive's CSV exports are not read; export C3D, TRC or BVH",
    r"(?!(?s:.*)\nDATA_INCLUDED\t3D\s(?s:.*) X\t)(FILE_VERSION\t.*\n)?NO_OF_(FRAMES|SAMPLES)\t": (
        "of Qualisys' TSV exports, only 3D markers under a column header are read; export that, or C3D"
    ),
}
